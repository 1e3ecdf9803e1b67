"""Turns that wait for an approval, or for the result of a tool that the caller runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import Chat, of_type, ok, refusal, states
from tests.support.model import calls, says

A = {"order": "A"}
LOCATE = {"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}


def test_a_caller_runs_its_own_tools_and_answers_them_one_by_one_on_any_worker(stack, model):
    model.script(calls(("locate", {}), ("locate", {"precise": True})), says("In Berlin."))
    chat = stack.start().session()
    turn = chat.say("Where am I?", tools=[LOCATE])
    assert (turn["status"], turn["finished_at"], states(turn)) == ("waiting", None, ["awaiting_result"] * 2)
    assert stack.sql("SELECT worker, lease_until FROM turns") == [(None, None)]
    first, second = (call["id"] for call in of_type(turn, "tool_call"))
    turn = ok(chat.resume(1, results=[{"id": second, "output": "denied", "is_error": True}]))
    assert (turn["status"], states(turn), len(model.requests)) == ("waiting", ["awaiting_result", "failed"], 1)
    turn = ok(chat.through(stack.start()).resume(1, results=[{"id": first, "output": {"city": "柏林"}}]))
    assert (turn["status"], turn["reply"], len(turn["steps"])) == ("completed", "In Berlin.", 2)
    assert model.said[-2:] == ['{"city": "柏林"}', "Error: denied"]
    assert model.last["tools"] == [{"type": "function", "function": LOCATE}]
    prompt = chat.prompt(1)
    assert [it["messages"] for it in (prompt, *prompt["follow_ups"])] == [it["messages"] for it in model.requests]
    assert [it["number"] for it in chat.api.admin.all("admin/turns", q="柏林")] == [1]


def test_a_plain_user_may_bring_tools_only_where_the_profile_allows_it(lite):
    chat = lite.start().signed_in("bob").session()
    status, _, message = refusal(chat.send("Hi", tools=[LOCATE]))
    assert (status, "profiles.default.allow" in message) == (403, True)
    allowing = lite.start(profile={"allow": ["tools"]}).signed_in("bob")
    assert chat.through(allowing).say("Hi", tools=[{"type": "function", "function": LOCATE}])["number"] == 1


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        ({"name": "pay"}, "a tool called 'pay' already"),
        ({"name": "a.b"}, "tools.0.name"),
        ({"name": "a", "parameters": {"type": 7}}, "tools.0.parameters: it is not a JSON Schema"),
    ],
)
def test_a_faulty_tool_of_the_callers_is_refused(lite, shop, tool, cause):
    chat = lite.start().session()
    status, _, message = refusal(chat.send("Hi", tools=[tool]))
    assert (status, cause in message, chat.turns()) == (422, True, [])


def test_other_calls_run_while_one_waits_for_approval(stack, shop, model):
    model.script(calls(("pay", A), ("look_up", A)), says("Paid."))
    chat = (
        stack.start(profile={"system": "For {{ claims.plan }}.", "claims": ["plan"]})
        .signed_in("bob", plan="gold")
        .session()
    )
    turn = chat.say("Pay")
    assert (states(turn), shop.names) == (["awaiting_approval", "done"], ["look_up"])
    assert [it["number"] for it in chat.api.admin.all("admin/turns", status="waiting")] == [1]
    assert (states(ok(chat.decide(turn))), shop.names) == (["done", "done"], ["look_up", "pay"])
    assert model.last["messages"][0]["content"] == "For gold."


def test_a_denied_call_is_not_run_and_the_model_hears_the_reason(lite, shop, model):
    model.script(calls(("pay", A)), says("As you wish."))
    chat = lite.start().session()
    turn = ok(chat.decide(chat.say("Pay"), approved=False, reason="Too dear"))
    assert (turn["status"], states(turn), shop.calls) == ("completed", ["denied"], [])
    assert "Too dear" in model.said[-1]


def test_of_many_approvals_at_once_one_takes_effect(stack, shop, model):
    model.script(calls(("pay", A)), says("Paid."))
    chat, other = stack.start().session(), stack.start()
    turn = chat.say("Pay")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda api: chat.through(api).decide(turn), [chat.api, other] * 4))
    assert sorted(answer.status_code for answer in answers) == [200] + [409] * 7
    assert (shop.names, len(model.requests)) == (["pay"], 2)


def test_repeats_under_their_idempotency_keys_get_the_same_turn(stack, shop, model):
    model.script(calls(("pay", A)), says("Paid."))
    chat = stack.start().session()
    waiting = ok(chat.send("Pay", key="k"))
    assert ok(chat.send("Pay", key="k")) == waiting
    done = ok(chat.decide(waiting, key="r"))
    assert ok(chat.decide(waiting, key="r")) == ok(chat.send("Pay", key="k")) == done
    for different in (chat.decide(waiting, key="other"), chat.decide(waiting, approved=False, key="r")):
        assert refusal(different)[:2] == (409, "not_waiting")
    assert shop.names == ["pay"]


def test_a_wrong_answer_is_refused_and_the_turn_goes_on_waiting(lite, shop, model):
    model.script(calls(("pay", A), ("locate", {})))
    chat = lite.start(limits={"tool_result_chars": 100}).session()
    turn = chat.say("Pay", tools=[LOCATE])
    pay, locate = (call["id"] for call in of_type(turn, "tool_call"))
    for body, status, cause in [
        ({}, 422, "Give results or approvals"),
        ({"results": [{"id": pay, "output": "paid"}]}, 422, "needs an approval"),
        ({"approvals": [{"id": locate, "approved": True}]}, 422, "needs a result"),
        ({"approvals": [{"id": pay, "approved": True}, {"id": "nope", "approved": True}]}, 422, "no call 'nope'"),
        ({"approvals": [{"id": pay, "approved": True}] * 2}, 422, "twice"),
        ({"results": [{"id": locate, "output": "x" * 101}]}, 413, "the limit is 100"),
        ({"results": [{"id": locate, "output": {"a": "\ud800"}}]}, 422, "U+D800"),
    ]:
        found, _, message = refusal(chat.resume(1, **body))
        assert (found, cause in message) == (status, True), message
    assert refusal(chat.through(chat.api.signed_in("bob")).decide(turn))[0] == 404
    assert (chat.turn(1), shop.calls) == (turn, [])


@pytest.mark.parametrize("move_on", ["message", "cancel", "import"])
def test_moving_on_closes_the_open_calls_as_unanswered(stack, shop, model, move_on):
    model.script(calls(("pay", A), ("locate", {})))
    chat = stack.start().session()
    waiting = chat.say("Pay", tools=[LOCATE])
    {"message": lambda: chat.say("Wait"), "cancel": lambda: chat.cancel(1), "import": lambda: chat.add(("a", "b"))}[
        move_on
    ]()
    assert (chat.turn(1)["status"], states(chat.turn(1))) == ("cancelled", ["unanswered"] * 2)
    assert refusal(chat.decide(waiting))[:2] == (409, "not_waiting")
    chat.say("Never mind")
    assert (model.said[0], ["unanswered" in text for text in model.said[2:4]]) == ("Pay", [True, True])
    assert shop.calls == []


def test_a_refused_message_leaves_the_turn_waiting(lite, shop, model):
    model.script(calls(("pay", A)))
    chat = lite.start(limits={"turns_per_minute": 1}).session()
    chat.say("Pay")
    assert (chat.send("More").status_code, chat.turn(1)["status"]) == (429, "waiting")


@pytest.mark.long
def test_a_waiting_turn_survives_the_death_of_every_worker_and_a_flush(full, shop, shared_redis, model):
    model.script(calls(("pay", A)), says("Paid."))
    node = full.node(workers=2)
    chat = node.api.session()
    waiting = chat.say("Pay")
    node.stop()
    shared_redis.client.flushall()
    node.start()
    assert (ok(chat.decide(waiting))["reply"], shop.names) == ("Paid.", ["pay"])


def test_the_other_protocols_say_that_a_turn_waits(lite, shop, model):
    model.default, api = calls(("pay", A)), lite.start()
    response = ok(api.post("/v1/responses", input="Pay"))
    assert (response["status"], "waiting for an approval" in response["notice"]) == ("incomplete", True)
    assert (
        "waiting"
        in ok(api.post("/v1/chat/completions", model="default", messages=[{"role": "user", "content": "Pay"}]))[
            "notice"
        ]
    )


def test_a_preview_a_fork_and_a_deletion_take_a_waiting_turn_as_closed(lite, shop, model):
    model.script(calls(("refund", A), ("pay", A)))
    chat = lite.start(sessions={"keep_deleted": True}).session()
    chat.say("Go")
    fork = Chat(chat.api, ok(chat.api.post(f"{chat.path}/fork", through=1))["id"])
    assert (states(fork.turn(1)), chat.turn(1)["status"]) == (["done", "unanswered"], "waiting")
    fork.say("Next")
    assert chat.preview("Next")["messages"] == model.last["messages"]
    chat.api.delete(chat.path)
    assert chat.api.admin.all("admin/turns", status="waiting") == []
