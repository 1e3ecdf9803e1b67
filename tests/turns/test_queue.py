"""Messages that are sent while a turn is running, with `if_busy: "enqueue"`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import ok, refusal, states, text_of
from tests.support.model import Held, calls, refuses
from tests.support.servers import eventually

pytestmark = pytest.mark.slow  # these wait for polls


def enqueue(chat, message, **options):
    """Returns the turn as soon as it is stored, and hangs up."""
    with chat.stream(message, if_busy="enqueue", **options) as events:
        return next(events).data


def ended(chat):
    return eventually(lambda: all(it["finished_at"] for it in chat.turns()) and chat.turns())


def test_queued_messages_are_stored_at_once_and_run_in_order(stack, model):
    held, chat, other = model.script(Held()), stack.start().session(), stack.start()
    assert enqueue(chat, "one")["status"] == "running"
    held.reached.wait(30)
    assert enqueue(chat.through(other), "two")["status"] == "queued"
    with chat.through(other).stream("three", if_busy="enqueue") as events, ThreadPoolExecutor() as pool:
        whole = pool.submit(chat.say, "four", if_busy="enqueue")
        eventually(lambda: chat.read()["queued_turns"] == 3)
        assert [it["status"] for it in chat.turns()] == ["running", "queued", "queued", "queued"]
        assert refusal(chat.send("jump"))[1] == "session_busy"
        held.release()
        assert (text_of(events), whole.result()["reply"]) == ("re: three", "re: four")
    assert model.said == ["one", "Once upon a time.", "two", "re: two", "three", "re: three", "four"]
    assert chat.read()["queued_turns"] == 0


def test_many_at_once_each_run_once_and_see_all_before_them(stack, model):
    chat, other = stack.start(limits={"queued_turns": 20}).session(), stack.start(limits={"queued_turns": 20})
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda n: chat.through([chat.api, other][n % 2]).say(f"m{n}", if_busy="enqueue"), range(12)))
    messages = [turn["message"] for turn in chat.turns()]
    assert sorted(messages) == sorted(f"m{n}" for n in range(12))
    asked = [[it["content"] for it in request["messages"] if it["role"] == "user"] for request in model.requests]
    assert asked == [messages[: n + 1] for n in range(12)]


def test_the_queue_is_bounded_and_a_cancelled_message_never_reaches_the_model(stack, model):
    held, chat = model.script(Held()), stack.start(limits={"queued_turns": 2}).session()
    for message in ("one", "oops", "three"):
        enqueue(chat, message)
    assert refusal(chat.send("four", if_busy="enqueue"))[:2] == (429, "queue_full")
    assert chat.cancel(2)["status"] == "cancelled"
    enqueue(chat, "four")
    held.release()
    assert [it["status"] for it in ended(chat)] == ["completed", "cancelled", "completed", "completed"]
    stack.flush_redis()
    chat.say("five")
    assert "oops" not in str(model.requests)


def test_a_repeat_is_queued_once_and_an_edit_not_at_all(stack, model):
    held, chat = model.script(Held()), stack.start().session()
    enqueue(chat, "one")
    with ThreadPoolExecutor() as pool:
        repeats = [pool.submit(chat.send, "two", key="k", if_busy="enqueue") for _ in range(3)]
        eventually(lambda: chat.read()["queued_turns"])
        assert refusal(chat.send("edit", replaces=1, if_busy="enqueue"))[1] == "session_busy"
        held.release()
    assert ([ok(it.result())["number"] for it in repeats], len(chat.turns())) == ([2, 2, 2], 2)


def test_an_interruption_stops_the_queue_too_and_keeps_what_was_said(stack, model):
    held, chat = model.script(Held(before=())), stack.start().session()
    for message in ("one", "two"):
        enqueue(chat, message)
    held.reached.wait(30)
    chat.say("three", if_busy="interrupt")
    assert ([it["status"] for it in chat.turns()], model.said) == (
        ["cancelled"] * 2 + ["completed"],
        ["one\n\ntwo\n\nthree"],
    )


def test_the_queue_goes_on_past_a_turn_that_fails_or_waits(lite, shop, model):
    held = model.script(Held(), refuses(500), calls(("pay", {"order": "A"})))
    chat = lite.start(profile={"task": "Help with this."}).session()
    for message in ("one", "two", "three", "four"):
        enqueue(chat, message)
    held.release()
    turns = ended(chat)
    assert [it["status"] for it in turns] == ["completed", "failed", "completed", "completed"]
    assert (states(turns[2]), shop.calls, str(model.last).count("Help with this.")) == (["awaiting_approval"], [], 1)


@pytest.mark.long
def test_another_worker_takes_up_the_queue_of_one_that_died(stack, model):
    model.script(Held())
    node = stack.node(sessions={"lease_seconds": 1})
    chat = node.api.session()
    for message in ("one", "two"):
        enqueue(chat, message, **({"reply_schema": {"type": "integer"}} if message == "two" else {}))
    node.stop()
    model.scripted.clear()
    model.default = Held(before=(), after=["2"])
    model.default.release()
    stack.start()
    eventually(lambda: stack.sql("SELECT reply FROM turns WHERE number = 2 AND status = 'completed'") == [("2",)])
    assert "response_format" in model.last


def test_a_deleted_sessions_queue_is_not_run(lite, model):
    held, chat = model.script(Held()), lite.start(sessions={"keep_deleted": True}).session()
    for message in ("one", "two"):
        enqueue(chat, message)
    held.reached.wait(30)
    chat.api.delete(chat.path)
    eventually(lambda: len(chat.api.admin.all("admin/turns", status="cancelled")) == 2)
    assert len(model.requests) == 1


def test_a_queued_turn_fails_once_those_ahead_have_used_up_the_quota(stack, model):
    held, chat = model.script(Held()), stack.start(limits={"tokens_per_day": 10}).session()
    for message in ("one", "two"):
        enqueue(chat, message)
    held.release()
    assert ([it["error"] and it["error"]["code"] for it in ended(chat)], len(model.requests)) == (
        [None, "quota_exceeded"],
        1,
    )
