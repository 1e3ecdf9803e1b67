"""A tool that is not idempotent never runs twice for one call, whatever fails."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.api import ok, parts_of, refusal, states, text_of
from tests.support.database_faults import Outage, intercept, lose_worker
from tests.support.model import Held, calls, data, refuses, says, writes
from tests.support.servers import eventually

A = {"order": "A"}
BREAKS_OFF = writes(data({"choices": [{"delta": {"content": "I have ref"}}]}))
pytestmark = pytest.mark.slow  # many of these wait for a lease or a poll


def test_a_repeat_carries_on_from_the_stored_steps(stack, shop, model):
    model.script(calls(("refund", A), text="One moment."), BREAKS_OFF, says("Refunded."))
    chat, other = stack.start().session(), stack.start()
    assert refusal(chat.send("Go", key="k"))[1] == "model_error"
    with ThreadPoolExecutor(4) as pool:
        turns = list(pool.map(lambda api: ok(chat.through(api).send("Go", key="k")), [chat.api, other] * 2))
    assert {(it["number"], it["reply"], len(it["steps"])) for it in turns} == {(1, "One moment.\n\nRefunded.", 2)}
    assert (shop.names, len(model.requests), model.last["messages"]) == (["refund"], 3, model.requests[1]["messages"])
    prompt = chat.prompt(1)
    assert [it["messages"] for it in (prompt, *prompt["follow_ups"])] == [it["messages"] for it in model.requests]
    assert [it["content"] for it in chat.preview("Next")["messages"][-2:]] == ["Refunded.", "Next"]


def test_a_failed_turn_that_ran_a_tool_stays_in_later_prompts_and_is_then_never_run_again(stack, shop, model):
    model.script(calls(("refund", A)), refuses(500))
    chat = stack.start().session()
    chat.send("Go", key="k")
    chat.say("Did it work?")
    assert model.said == ["Go", None, '{"did": "refund", "order": "A"}', "(No reply was given.)", "Did it work?"]
    for repeat in (chat.send("Go", key="k"), chat.resume(1)):
        assert refusal(repeat)[:2] == (409, "not_waiting")
    assert (shop.names, len(chat.turns())) == (["refund"], 2)


def test_a_resume_that_failed_can_be_repeated_but_not_reversed(lite, shop, model):
    model.script(calls(("pay", A)), refuses(500), says("Paid."))
    chat = lite.start().session()
    waiting = chat.say("Pay")
    assert refusal(chat.decide(waiting))[1] == "model_error"
    assert "approved already" in refusal(chat.decide(waiting, approved=False))[2]
    assert (ok(chat.decide(waiting))["reply"], shop.names) == ("Paid.", ["pay"])


def test_after_a_crash_only_an_idempotent_call_runs_again(stack, shop, model):
    model.script(calls(("refund", A), ("look_up", A), ("pay", A)), says("Let me check."))
    holds, node = [shop.hold("refund"), shop.hold("look_up")], stack.node(sessions={"lease_seconds": 1})
    chat = node.api.session()
    with ThreadPoolExecutor() as pool, suppress(httpx.TransportError):
        sending = pool.submit(chat.send, "Go", key="k")
        assert all(hold.reached.wait(30) for hold in holds)
        node.stop()
        sending.result()
    for hold in holds:
        hold.release()
    chat = chat.through(stack.start())
    eventually(lambda: chat.turn(1)["status"] == "failed")
    assert states(chat.turn(1)) == ["unknown", "unknown", "awaiting_approval"]
    turn = ok(chat.decide(ok(chat.send("Go", key="k"))))
    assert (states(turn), sorted(shop.names)) == (["unknown", "done", "done"], ["look_up", "look_up", "pay", "refund"])
    assert len({call["id"] for call in shop.calls}) == 3
    assert "outcome of this call is not known" in model.said[2]


def test_a_run_that_lost_its_lease_commits_nothing_even_when_its_worker_has_the_turn_again(stack, shop, model):
    model.script(calls(("refund", A)), says("Second run."))
    chat, slow = stack.start().session(), shop.hold("refund")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(chat.send, "Go", key="k")
        slow.reached.wait(30)
        lose_worker(stack)
        turn = ok(chat.send("Go", key="k"))
        slow.release()
        first.result()
    assert (states(turn), chat.turn(1), shop.names) == (["unknown"], turn, ["refund"])


@pytest.mark.parametrize("committed", [False, True])
def test_a_call_runs_only_once_its_commit_is_confirmed(stack, shop, model, monkeypatch, committed):
    attempts = []

    def is_first_checkpoint(batch):
        attempts.extend([len(shop.calls)] if batch.is_checkpoint else [])
        return batch.is_checkpoint and len(attempts) == 1

    intercept(monkeypatch, Outage(is_first_checkpoint, committed))
    model.script(calls(("refund", A)), says("Done."))
    turn = stack.start().session().say("Go")
    assert (states(turn), attempts, shop.names) == (["done"], [0, 0, 1], ["refund"])


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize(("revision", "state", "ran"), [(0, "failed", []), (1, "done", ["refund"])])
def test_a_turn_that_gave_up_on_a_checkpoint_can_be_carried_on(
    stack, shop, model, monkeypatch, committed, revision, state, ran
):
    intercept(monkeypatch, Outage(lambda it: it.is_checkpoint and it.turn["revision"] == revision, committed))
    model.script(calls(("refund", A)), says("Done."))
    chat = stack.start(sessions={"lease_seconds": 2}).session()
    assert refusal(chat.send("Go", key="k"))[1] == "storage_unavailable"
    turn = ok(chat.send("Go", key="k"))
    assert (turn["number"], turn["reply"], states(turn), shop.names) == (1, "Done.", [state], ran)
    assert stack.sql("SELECT sum(prompt_tokens) FROM ledger") == [(turn["usage"]["prompt_tokens"],)]


def test_no_call_runs_once_its_session_is_erased(stack, shop, model):
    chat, other = stack.start().session(), stack.start()

    def erase_and_call(wire):
        other.delete(chat.path)
        calls(("refund", A))(wire)

    model.script(erase_and_call)
    assert (chat.say("Go")["status"], shop.calls) == ("cancelled", [])


def test_an_edit_takes_effect_with_its_first_call(stack, shop, model):
    chat = stack.start().session()
    chat.say("Refund B")
    model.script(calls(("refund", A)), refuses(500), says("Done."))
    chat.send("Refund A", replaces=1)
    assert ([it["number"] for it in chat.turns()], chat.read()["title"]) == ([2], "Refund A")
    assert (ok(chat.resume(2))["reply"], model.said[0]) == ("Done.", "Refund A")


@pytest.mark.parametrize("kind", ["text", "parts"])
def test_a_stream_of_a_turn_that_was_carried_on_begins_again(lite, shop, model, kind):
    model.script(calls(("refund", A)), BREAKS_OFF, says("It is all refunded."))
    chat = lite.start().session()
    with chat.stream("Go", events=kind) as stream:
        *_, last_seen, _ = stream
    done = ok(chat.resume(1))
    with chat.follow(1, last_seen.id) as stream:
        events = list(stream)
    assert (events[0].name, ok(chat.resume(1))) == ("start", done)
    assert text_of(events) == done["reply"] if kind == "text" else parts_of(events) == done["parts"]


def test_a_follower_that_misses_the_failure_is_not_sent_the_next_attempts_text(lite, shop, model):
    first, second = Held(before=["I have not"]), Held(before=["It is all refunded"])
    model.script(calls(("refund", A)), first, second)
    chat, other = lite.start(sessions={"lease_seconds": 1}).session(), lite.start()
    with chat.stream("Go"), chat.through(other).follow(1) as follower:
        assert (next(follower).name, next(follower).data) == ("start", {"text": "I have not"})
        lose_worker(lite)
        with chat.api.events("POST", f"{chat.path}/turns/1/resume", {"stream": True}):
            eventually(lambda: chat.turn(1)["reply"] == "It is all refunded")
            assert [(it.name, it.data["status"]) for it in follower] == [("done", "failed")]
            second.release()


def test_a_failed_turn_that_is_cancelled_is_never_carried_on(stack, shop, model):
    model.script(calls(("look_up", A)), refuses(500), calls(("refund", A)))
    chat = stack.start().session()
    chat.send("Go", key="k")
    assert chat.cancel(1)["status"] == "failed"
    assert [refusal(it)[1] for it in (chat.send("Go", key="k"), chat.resume(1))] == ["not_waiting"] * 2
    assert shop.names == ["look_up"]


def test_no_call_runs_if_its_turn_was_stopped_before_the_commit(stack, shop, model, monkeypatch):
    monkeypatch.setattr("chatsvc.storage.redis.relay.Relay.request_renewal", lambda *_: None)
    chat, other = stack.start().session(), stack.start(sessions={"keep_deleted": True})

    def delete_and_call(wire):
        other.delete(chat.path)
        calls(("refund", A), ("pay", A))(wire)

    model.script(delete_and_call)
    turn = chat.say("Go")
    assert (turn["status"], states(turn), shop.calls) == ("cancelled", ["failed", "unanswered"], [])


@pytest.mark.parametrize("second_step", [refuses(500), calls(("pay", A))])
def test_a_client_that_resends_its_history_neither_hides_nor_doubles_a_turn_with_calls(lite, shop, model, second_step):
    def send(*texts):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return chat.api.post("/v1/chat/completions", {"X-Session-Id": chat.id}, model="default", messages=messages)

    chat = lite.start().session().add(("Hi", "Hello"))
    model.script(calls(("refund", A), text="One moment."), second_step)
    send("Hi", "Hello", "Refund A")
    model.script(calls(("pay", A), text="May I?"))
    ok(send("Hi", "Hello", "Refund A"))
    assert '{"did": "refund", "order": "A"}' in model.said
    ok(send("Hi", "Hello", "Refund A", "May I?", "Yes"))
    assert [it["message"] for it in chat.turns()] == ["Hi", "Refund A", "Refund A", "Yes"]


def test_a_regeneration_that_has_called_a_tool_can_be_interrupted_by_another(stack, shop, model):
    chat = stack.start().session()
    chat.say("Go")
    model.script(calls(("look_up", A)), held := Held())
    with chat.stream("Go", replaces=1):
        held.reached.wait(30)
        chat.say("Go", replaces=1, if_busy="interrupt")
    assert [it["number"] for it in chat.turns()] == [3]


def test_a_regeneration_that_is_cancelled_as_it_calls_leaves_the_earlier_answer(stack, shop, model, monkeypatch):
    monkeypatch.setattr("chatsvc.storage.redis.relay.Relay.request_renewal", lambda *_: None)
    chat, other = stack.start().session(), stack.start()
    chat.say("Go")
    with ThreadPoolExecutor() as pool:

        def cancel_and_call(wire):
            pool.submit(chat.through(other).cancel, 2)
            eventually(lambda: stack.sql("SELECT number FROM turns WHERE cancel_requested"))
            calls(("refund", A))(wire)

        model.script(cancel_and_call)
        assert chat.say("Go", replaces=1)["status"] == "cancelled"
    assert (chat.turn(1)["superseded_by"], shop.calls) == (None, [])


def test_a_retry_does_not_take_over_a_turn_that_only_reads_as_interrupted(stack, model, shop, monkeypatch):
    chat, held = stack.start(**shop.settings).session(), shop.hold("refund")
    model.script(calls(("refund", {"order": "A"})), says("Done."))
    intercept(monkeypatch, Outage(lambda it: it.renews_leases or it.turn.get("only_if_expired")))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(chat.say, "refund it", key="k")
        held.reached.wait(10)
        stack.sql("UPDATE turns SET lease_until = 0")
        chat.send("refund it", key="k")
        held.release()
    assert (first.result()["status"], states(chat.turn(1)), shop.names) == ("completed", ["done"], ["refund"])
