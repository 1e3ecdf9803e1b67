"""What a user can read, change and delete of the data that is kept about them."""

import json
from base64 import b64decode

import pytest

from tests.support.api import Chat, ok, refusal
from tests.support.model import calls, says, thinks


def fill(api):
    chat = api.session()
    chat.say("第一", attachments=[api.upload("a.txt", b"a receipt")])
    chat.say("Edited", replaces=1)
    ok(api.post("memories", text="Likes tea"))
    return chat


def test_the_export_has_all_of_the_callers_data_and_nothing_that_they_may_not_see(stack, model):
    api = stack.start(profile={"system": "Hidden rules."})
    api.session().say("Another user's words")
    model.script(thinks("Hidden thoughts.", "Hi."))
    chat = fill(bob := api.signed_in("bob"))
    response = bob.get("me/export")
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert [it["type"] for it in lines] == ["session", "turn", "turn", "memory", "file", "usage"]
    assert [it["data"] for it in lines[:3]] == [chat.read(), chat.turn(1), chat.turn(2)]
    assert (lines[3]["data"]["text"], b64decode(lines[4]["data"]["content"])) == ("Likes tea", b"a receipt")
    assert ("Hidden" in response.text, "Another" in response.text) == (False, False)


def test_the_export_has_the_summaries_that_were_written(stack):
    chat = stack.start(profile={"max_turns": 2}).session().add(*[("Hello.", "Hi.")] * 4)
    chat.say("Go on.")
    stack.settle()
    lines = map(json.loads, chat.api.get("me/export").text.splitlines())
    [summary] = [it["data"] for it in lines if it["type"] == "summary"]
    assert (summary["session_id"], summary["text"]) == (chat.id, "Notes.")


@pytest.mark.parametrize("keep_deleted", [False, True])
def test_deleting_ones_data_leaves_other_users_and_ones_quota_alone(stack, keep_deleted):
    api = stack.start(sessions={"keep_deleted": keep_deleted}, limits={"turns_per_minute": 2})
    other, bob = fill(api), api.signed_in("bob")
    fill(bob)
    bob.upload("unused.txt", b"unused")
    assert bob.delete("me").status_code == 204
    kinds = {json.loads(line)["type"] for line in bob.get("me/export").text.splitlines()}
    assert (kinds, len(api.admin.all("admin/sessions", user="bob"))) == (({"usage"}, 1) if keep_deleted else (set(), 0))
    assert (len(other.turns()), len(api.all("memories")), bob.session().send("Hi").status_code) == (1, 1, 429)


def test_only_the_backend_sets_backend_metadata_which_tools_are_sent(stack, shop, model):
    backend = stack.start()
    chat = backend.session(backend_metadata={"plan": "gold"}).through(user := backend.signed_in("alice"))
    for refused in (
        user.patch(chat.path, backend_metadata={}),
        user.post("sessions", backend_metadata={"plan": "gold"}),
        backend.staff().patch(f"admin/{chat.path}", backend_metadata={}),
    ):
        assert refusal(refused)[0] == 403
    assert ok(user.patch(chat.path, metadata={"plan": "best"}))["backend_metadata"] == {"plan": "gold"}
    ok(backend.admin.patch(f"admin/{chat.path}", backend_metadata={"plan": "silver"}))
    model.script(calls(("look_up", {"order": "A"})), says("Done."))
    Chat(user, ok(user.post(f"{chat.path}/fork"))["id"]).say("Hi")
    assert shop.calls[0]["backend_metadata"] == {"plan": "silver"}
