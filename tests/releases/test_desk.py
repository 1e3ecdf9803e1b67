"""Work that a release left unfinished is there for today's code, which can finish it."""

import json

import pytest

from tests.releases import desk_scenario
from tests.releases.comparison import differences
from tests.support.api import Api, Chat, of_type, ok, states
from tests.support.openai_api import ResendingClient
from tests.support.servers import eventually

databases = pytest.mark.parametrize("source", ["sqlite file", "postgresql dump"])
every_source = pytest.mark.parametrize(
    "source", ["sqlite file", "postgresql dump", "export into sqlite", "export into postgresql"]
)
NOT_EXPORTED = ("admin/usage", "admin/webhooks")


@every_source
def test_everything_reads_as_it_did_and_waiting_turns_go_on(upgrade_desk, source, model, shop):
    _, api, facts = upgrade_desk(source)
    reads = {
        path: it for path, it in facts["reads"].items() if "export" not in source or not path.startswith(NOT_EXPORTED)
    }
    turns = [turn for path, page in reads.items() if path.endswith("/turns") for turn in page["items"]]
    kinds = {"text", "reasoning", "refusal", "file", "source", "tool_call", "tool_result"}
    assert {part["type"] for turn in turns for part in turn["parts"]} == kinds
    for path, released in reads.items():
        assert differences(released, desk_scenario.read(api, path), path) == []
    for released in facts["responses"]:
        assert differences(released, ok(api.get(f"/v1/responses/{released['id']}"))) == []

    user, staff, caller = (Chat(api, facts[f"awaits_{it}"]) for it in ("user", "staff", "result"))
    [call] = of_type(caller.turn(1), "tool_call")
    finished = [
        user.decide(user.turn(1)),
        staff.staff_decides(staff.turn(1)),
        caller.resume(1, results=[{"id": call["id"], "output": "sunny"}]),
        Chat(api, facts["failed_after_call"]).send(desk_scenario.KEYED_REFUND, key="refund"),
    ]
    assert [(it["number"], it["status"], states(it)) for it in map(ok, finished)] == [(1, "completed", ["done"])] * 4
    assert shop.names == ["pay", "wire"]

    client = ResendingClient(api, facts["resent"]["messages"]).say("And oolong?")
    assert client.session_id == facts["resent"]["session_id"]
    taken = Chat(api, facts["taken"])
    assert taken.staff_says("Me too.", by="agent-2").status_code == 409
    ok(taken.set_handler("bot"))
    taken.say("Thanks.")
    prompt = json.dumps([it for it in model.requests if it["messages"][-1]["content"].endswith("Thanks.")])
    assert all(text in prompt for text in ("We will send a new one.", "likes oolong", "lives in Lyon"))


@databases
def test_keys_vectors_uploads_events_and_running_turns_are_taken_up(upgrade_desk, source, shop, receiver):
    stack, api, facts = upgrade_desk(source)
    me = ok(Api(api.http, facts["key"]).request("GET", "me", None, {"X-User-Id": "erin"}))
    assert (me["user"], me["scopes"]) == ("erin", ["reviewer"])
    assert "revoked" in Api(api.http, facts["revoked_key"]).get("me").text
    assert api.get(f"files/{facts['unused_file']}/content").text == "Never attached."
    recalled = Chat(stack.start(profile={"digest_tokens": 0}), facts["parts"]).preview(desk_scenario.CAR_QUESTION)[
        "passages"
    ]
    assert desk_scenario.CAR in [passage["text"] for passage in recalled]

    queue, in_call = (Chat(api.signed_in("dave"), facts[it]) for it in ("queue", "in_call"))
    eventually(lambda: queue.turn(2)["status"] == "completed")
    assert [(it["status"], it["reply"]) for it in queue.turns()] == [("failed", "Once upon"), ("completed", "Noted.")]
    eventually(lambda: in_call.turn(1)["status"] == "failed")
    assert (states(ok(in_call.resume(1))), shop.calls) == (["unknown"], [])

    stack.clock.advance(minutes=1)
    assert [event["data"]["rating"] for event in eventually(lambda: receiver.bodies)] == ["up"]
    ok(api.admin.post("admin/webhooks/deliveries/retry"))
    eventually(lambda: not api.admin.all("admin/webhooks/deliveries"))
    assert {event["data"]["session_id"] for event in receiver.bodies} == {
        facts[it] for it in ("queue", "parts", "taken", "awaits_person")
    }
