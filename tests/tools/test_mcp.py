"""Tools from a real MCP server, over both transports."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import mcp_shop
from tests.support.api import of_type, ok, states
from tests.support.model import calls, says
from tests.support.servers import Server, eventually, free_port
from tests.support.shop import Hold

COMMAND = [sys.executable, mcp_shop.__file__]
PROFILE = {"tools": ["shop"]}
pytestmark = pytest.mark.slow


class McpOverHttp(Server):
    def start(self):
        self.launch(*COMMAND, self.port)
        self.wait_until(lambda: not socket.create_connection(("127.0.0.1", self.port)).close(), [OSError])


@pytest.fixture(params=["http", "stdio"])
def mcp(request, lite):
    """Returns the HTTP server, if there is one."""
    if request.param == "stdio":
        lite.base["mcp"] = {"shop": {"command": COMMAND, "env": {"SHOP_KEY": "k1"}}}
        return None
    server = lite.cleanup.enter_context(McpOverHttp())
    lite.base["mcp"] = {"shop": {"url": f"http://127.0.0.1:{server.port}/mcp", "headers": {"X-Key": "k1"}}}
    return server


def outputs(turn):
    return sorted(result["output"] for result in of_type(turn, "tool_result"))


@pytest.mark.long
def test_many_turns_call_it_at_once_inside_a_real_worker(lite, model, mcp):
    def answer(wire):
        if wire.body["messages"][-1]["role"] == "tool":
            return says("Met.")(wire)
        return calls(*[("meet", {"name": f"{wire.last_message}{n}", "party": 20}) for n in (1, 2)])(wire)

    model.default, node = answer, lite.serve(profile=PROFILE)
    with ThreadPoolExecutor(10) as pool:
        turns = list(pool.map(lambda name: node.api.session().say(name), "abcdefghij"))
    assert list(map(outputs, turns)) == [[f"met {name}1", f"met {name}2"] for name in "abcdefghij"]
    assert "shop: orders_whose, meet, refund, crash" in node.banner
    node.http.close()
    node.process.terminate()
    assert node.process.wait(30) == 0
    assert "Traceback" not in node.log, node.log


def test_the_server_is_told_the_user_and_its_errors_and_approvals_work(lite, model, mcp):
    model.script(calls(("orders_whose", {}), ("refund", {"order": "A"}), ("meet", {"name": 1})), says("Done."))
    chat = lite.start(profile=PROFILE, mcp={"shop": {"approval": {"refund": "user"}}}).session()
    waiting = chat.say("Go")
    assert states(waiting) == ["done", "awaiting_approval", "failed"]
    assert states(ok(chat.decide(waiting))) == ["done", "failed", "failed"]
    assert (model.said[-3], "A cannot be refunded" in model.said[-2]) == ("alice k1", True)


@pytest.mark.long
def test_a_server_that_dies_or_hangs_in_a_call_leaves_it_unknown_and_is_used_again(lite, model, mcp, tmp_path):
    record = tmp_path / "record"
    chat = lite.node(profile=PROFILE, mcp={"shop": {"timeout_seconds": 8}}).api.session()
    model.script(calls(("crash", {"record": str(record)})), says("Hm."))
    assert (states(chat.say("Go")), record.read_text()) == (["unknown"], "ran\n")
    if mcp:
        mcp.stop()
        mcp.start()
    model.script(calls(("orders_whose", {}), ("meet", {"name": "a", "party": 2})), says("Done."))
    assert states(chat.say("Again")) == ["done", "unknown"]


def test_turns_go_on_while_a_server_is_down_and_get_its_tools_when_it_is_back(lite, model, logged, monkeypatch):
    monkeypatch.setattr("chatsvc.tools.mcp_server.RETRY_SECONDS", 0.1)
    server = McpOverHttp()
    lite.base["mcp"] = {"shop": {"url": f"http://127.0.0.1:{server.port}/mcp", "tools": ["refund"]}}
    chat = lite.start(profile=PROFILE).session()
    chat.say("Hi")
    assert ("tools" in model.last, "mcp_tools_unavailable" in [line["event"] for line in logged]) == (False, True)
    lite.cleanup.enter_context(server)
    assert [tool["name"] for tool in eventually(lambda: chat.preview("Hi")["tools"])] == ["refund"]


def test_a_misspelt_approval_offers_no_tool_and_the_doctor_says_so(lite):
    gone = {"url": f"http://127.0.0.1:{free_port()}/mcp"}
    lite.base["mcp"] = {"shop": {"command": COMMAND, "approval": {"refnud": "user"}}, "gone": gone}
    assert lite.start(profile=PROFILE).session().preview("Hi")["tools"] == []
    report = lite.run("doctor").output
    assert "FAIL  mcp.shop: mcp.shop names the tool 'refnud'" in report
    assert "FAIL  mcp.gone" in report


def test_with_several_servers_each_name_says_whose_it_is(lite):
    server = {"command": COMMAND, "tools": ["refund"]}
    api = lite.start(profile={"tools": ["eu", "us"]}, mcp={"eu": server, "us": server})
    assert [tool["name"] for tool in api.session().preview("Hi")["tools"]] == ["eu_refund", "us_refund"]


class OlderServer(BaseHTTPRequestHandler):
    """An MCP server with sessions, as they were before 2026-07-28, behind a gateway that can fail."""

    def do_POST(self):
        state, message = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if message["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "older", "version": "1"}}
            return self.answer(200, message, about | {"protocolVersion": "2025-06-18"})
        if (session := self.headers.get("Mcp-Session-Id")) != state.session or "id" not in message:
            return self.answer(202 if session == state.session else 404 if session else 400)
        if message["method"] == "tools/list":
            tools = [
                {"name": name, "inputSchema": {"type": "object"}}
                for name in ("fine", "slow", "gateway", "drop", "restart")
            ]
            return self.answer(200, message, {"tools": tools})
        state.ran.append(name := message["params"]["name"])
        if name == "slow":
            state.hold.wait()
        if name == "restart":
            state.session += " again"
        if name == "drop":
            return None
        return self.answer(504) if name == "gateway" else self.answer(200, message, {"content": []})

    def answer(self, status, request=None, result=None):
        body = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode() if request else b""
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if request else "text/html")
        self.send_header("Content-Length", len(body))
        self.send_header("Mcp-Session-Id", self.headers.get("Mcp-Session-Id", self.server.session))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_gateway_a_dropped_call_and_a_lost_session_harm_no_other_call(lite, model):
    def call(name):
        return states(api.session().say(name))

    model.default = lambda wire: (says("OK") if len(wire.body["messages"]) > 2 else calls((wire.last_message, {})))(
        wire
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), OlderServer) as server, ThreadPoolExecutor() as pool:
        server.session, server.ran, server.hold = "first", [], Hold()
        pool.submit(server.serve_forever, 0.01)
        try:
            api = lite.start(profile=PROFILE, mcp={"shop": {"url": f"http://127.0.0.1:{server.server_port}/mcp"}})
            slow = pool.submit(call, "slow")
            server.hold.reached.wait(30)
            assert call("gateway") + call("drop") == ["unknown"] * 2
            server.hold.release()
            assert slow.result() + call("fine") == ["done"] * 2
            assert call("restart") + call("restart") + call("fine") == ["done"] * 3
            assert server.ran == ["slow", "gateway", "drop", "fine", "restart", "restart", "fine"]
        finally:
            server.shutdown()
