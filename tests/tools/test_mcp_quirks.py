"""What MCP servers that the official SDK did not write may list and answer."""

import json
import threading
from http.server import ThreadingHTTPServer

import pytest

from tests.support.api import of_type, states
from tests.support.model import calls, says
from tests.tools.test_mcp import OlderServer

ORDERS = {"orders": ["A", "B"]}
pytestmark = pytest.mark.slow


class Scripted(OlderServer):
    def do_POST(self):  # noqa: N802
        state, message = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if state.hangs:
            return state.closing.wait(60)
        if state.refuses.get(message["method"]):
            return self.answer(state.refuses[message["method"]])
        if message["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "scripted", "version": "1"}}
            return self.answer(200, message, about | {"protocolVersion": "2025-06-18"})
        if message["method"] == "tools/list":
            page = int(message.get("params", {}).get("cursor") or 0)
            more = {"nextCursor": str(page + 1)} if state.pages[page + 1 :] else {}
            return self.answer(200, message, {"tools": state.pages[page], **more})
        if message["method"] == "tools/call":
            state.calls.append(message["params"])
            return self.answer(200, message, state.result)
        return self.answer(400 if "id" in message else 202)


def tool(name, **schema):
    return {"name": name, "inputSchema": {"type": "object", **schema}}


@pytest.fixture
def server(lite):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as it:
        vars(it).update(session="s", hangs=False, refuses={}, calls=[], closing=threading.Event())
        it.pages, it.result = [[tool("orders") | {"title": "Your orders"}]], {"content": []}
        it.settings = {"url": f"http://127.0.0.1:{it.server_port}/mcp"}
        lite.base["mcp"], lite.base["profiles"]["default"]["tools"] = {"shop": it.settings}, ["shop"]
        threading.Thread(target=it.serve_forever, args=(0.01,), daemon=True).start()
        yield it
        it.closing.set()
        it.shutdown()


def text(words):
    return {"type": "text", "text": words}


def test_the_model_gets_structured_data_once_and_links(lite, server, model):
    chat = lite.start().session()
    link = {"type": "resource_link", "name": "Invoice", "uri": "https://shop.test/1.pdf"}
    for server.result, given in [
        ({"content": [text("Found 2.")], "structuredContent": ORDERS}, f"Found 2.\n{json.dumps(ORDERS)}"),
        ({"content": [text("")], "structuredContent": ORDERS}, json.dumps(ORDERS)),
        ({"content": [text('{"orders":["A","B"]}')], "structuredContent": ORDERS}, '{"orders":["A","B"]}'),
        ({"content": [text("A"), text("B")], "structuredContent": {"result": ["A", "B"]}}, "A\nB"),
        ({"content": [link]}, "Invoice: https://shop.test/1.pdf"),
    ]:
        model.script(calls(("orders", {})), says("OK"))
        assert of_type(chat.say(given), "tool_call")[0]["title"] == "Your orders"
        assert model.said[-1] == given
    assert model.last["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {}}


def test_a_faulty_schema_costs_only_its_own_tool(lite, server, model):
    letters = tool("letters", properties={"name": {"type": "string", "pattern": r"^\p{L}+$"}})
    faulty = tool("faulty", properties={"name": {"type": "string", "required": True}})
    server.pages = [[letters, faulty, {"name": "bare", "inputSchema": {}}]]
    model.script(calls(("letters", {"name": "王"}), ("letters", {"name": "1"}), ("bare", {})), says("OK"))
    assert states(lite.start().session().say("Go")) == ["done", "failed", "done"]
    assert "FAIL  mcp.shop: 'faulty' is left out" in lite.run("doctor").output


@pytest.mark.parametrize("status", [401, 403, 429])
def test_a_refused_call_has_failed_and_says_why(lite, server, model, status):
    server.refuses["tools/call"] = status
    model.script(calls(("orders", {})), says("OK"))
    assert (states(lite.start().session().say("Go")), f"status {status}" in model.said[-1]) == (["failed"], True)
    server.refuses["initialize"] = status
    assert f"status {status}" in lite.run("doctor").output


def test_a_long_list_is_read_whole_and_too_many_tools_are_reported(lite, server, logged):
    server.pages = [[tool(f"t{page}_{n}") for n in range(5)] for page in range(30)]
    assert len(lite.start(model={"context_tokens": 100_000}).session().preview("Hi")["tools"]) == 128
    assert [it["listed"] for it in logged if it["event"] == "tools_left_out"] == [150]
    assert "FAIL  mcp.shop: A model takes 128 tools" in lite.run("doctor").output


def test_servers_that_hang_are_waited_for_together_and_once(lite, server, monkeypatch):
    monkeypatch.setattr("chatsvc.tools.mcp_server.FIRST_WAIT_SECONDS", 0.3)
    monkeypatch.setattr("chatsvc.tools.mcp_client.CONNECT_SECONDS", 10**4)
    monkeypatch.setattr("chatsvc.tools.mcp_client.CLOSE_SECONDS", 0)
    server.hangs = True
    chat = lite.start(mcp={"other": server.settings}, profile={"tools": ["shop", "other"]}).session()
    assert [chat.say(it)["reply"] for it in "ab"] == ["re: a", "re: b"]


def test_claims_go_in_the_calls_meta_and_a_private_result_stays_hidden(lite, server, model):
    server.result = {"content": [text("margin 40%")]}
    model.script(calls(("orders", {})), says("OK"))
    api = lite.start(mcp={"shop": {"forward_claims": ["key"], "private": True, "titles": {"orders": "Look"}}})
    turn = api.signed_in("bob", key="k").session().say("Go")
    assert (server.calls[0]["_meta"]["chatsvc/claims"], model.said[-1]) == ({"key": "k"}, "margin 40%")
    assert ("margin" in str(turn), of_type(turn, "tool_call")[0]["title"]) == (False, "Look")
