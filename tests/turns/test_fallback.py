"""Models that answer when the profile's own fails."""

import pytest

from chatsvc.domain.errors import SetupError
from tests.support.api import complete, ok, refusal, states, text_of
from tests.support.model import Held, ScriptedModel, calls, data, refuses, says, writes


@pytest.fixture
def second(lite, model):
    with ScriptedModel(summaries_apart=True) as server:
        models = lite.base["models"]
        models["second"] = models["default"] | {"base_url": server.url, "name": "second"}
        models["default"]["fallback"] = ["second"]
        yield server


@pytest.mark.parametrize("failure", [refuses(500), refuses(401), refuses(429), refuses(400), Held(before=())])
def test_the_next_model_answers_with_the_whole_history(lite, second, model, failure):
    model.default = failure
    timeout = {"timeout_seconds": 0.3} if isinstance(failure, Held) else {}
    chat = lite.start(model=timeout).session().add(("Earlier", "Yes"))
    with chat.stream("Hello") as events:
        assert text_of(events) == "re: Hello"
    turn, prompt = chat.turn(2), chat.prompt(2)
    assert (turn["model"], len(turn["steps"]), second.said) == ("second", 1, ["Earlier", "Yes", "Hello"])
    assert (prompt["messages"], prompt["follow_ups"]) == (second.last["messages"], [])


def test_the_prompt_is_rebuilt_for_the_fallbacks_own_window_and_template(stack, second, model):
    own = {"context_tokens": 400, "template": "chatml"}
    chat = stack.start(models={"second": own}).session().add(*[(f"question {n} " * 10, "answer") for n in range(8)])
    model.script(refuses(503))
    chat.say("Hello")
    prompt = chat.prompt(9)
    assert (prompt["text"], prompt["budget"], prompt["tokens"] <= 300) == (second.last["prompt"], 300, True)
    assert ("question 0" in str(model.last), "question 0" in prompt["text"], "question 7" in prompt["text"]) == (
        True,
        False,
        True,
    )
    assert (chat.say("Again")["model"], chat.prompt(10)["messages"]) == ("scripted", model.last["messages"])
    assert chat.prompt(10)["window"] == list(range(1, 10))


def test_a_hooks_documents_are_shortened_for_the_fallback(lite, second, model, receiver):
    receiver.answer = lambda _: {"action": "allow", "context": [{"id": "a", "text": "word " * 1200}]}
    model.script(refuses(500))
    chat = lite.start(models={"second": {"context_tokens": 1000}}, profile={"before_turn": receiver.url}).session()
    assert (chat.say("Hello")["model"], "Shortened" in second.said[0]) == ("second", True)
    assert chat.prompt(1)["messages"] == second.last["messages"]


def test_a_model_that_fails_after_its_first_output_is_not_replaced(lite, second, model):
    model.script(writes(data({"choices": [{"delta": {"content": "Once upon"}}]}), data({"error": {"message": "boom"}})))
    chat = lite.start().session()
    assert (refusal(chat.send("Hello"))[1], chat.turn(1)["model"], second.requests) == ("model_error", "scripted", [])


def test_a_later_step_falls_back_without_running_a_tool_again(stack, second, shop, model):
    model.script(calls(("refund", {"order": "A"})), refuses(500))
    second.script(calls(("look_up", {"order": "A"})), says("Refunded."))
    chat = stack.start().session()
    turn, prompt = chat.say("Refund"), chat.prompt(1)
    assert (turn["model"], states(turn), len(turn["steps"]), shop.names) == (
        "second",
        ["done"] * 2,
        3,
        ["refund", "look_up"],
    )
    sent = [it["messages"] for it in (model.requests[0], *second.requests)]
    assert [it["messages"] for it in (prompt, *prompt["follow_ups"])] == sent
    assert {it["key"] for it in ok(chat.api.admin.get("admin/usage", by="model"))["items"]} == {"scripted", "second"}


def test_a_model_that_keeps_failing_is_skipped_for_a_while_but_is_the_last_resort(lite, second, model):
    answers, model.default = model.default, refuses(500)
    chat = lite.start().session()
    assert ([chat.say("Hi")["model"] for _ in range(5)], len(model.requests)) == (["second"] * 5, 3)
    second.script(refuses(500))
    model.default = answers
    assert [chat.say("Hi")["model"] for _ in range(2)] == ["scripted"] * 2
    model.script(*[refuses(500)] * 3)
    chat = chat.through(lite.start(model={"skip_seconds": 0}))
    assert [chat.say("Hi")["model"] for _ in range(4)] == ["second"] * 3 + ["scripted"]


def test_one_users_refused_prompts_do_not_get_a_model_skipped(lite, second, model):
    model.script(*[refuses(400)] * 4)
    api = lite.start()
    assert [api.session().say("Hi")["model"] for _ in range(5)] == ["second"] * 4 + ["scripted"]


def test_one_users_refused_parameter_does_not_get_a_model_skipped(lite, second, model):
    model.script(*[lambda wire: wire.answer(400, {"error": {"message": "seed is out of range"}})] * 4)
    api = lite.start(profile={"allow": ["sampling"]})
    for _ in range(4):
        complete(api, seed=7)
    assert (len(second.requests), api.session().say("Hi")["model"]) == (4, "scripted")


@pytest.mark.parametrize("unfit", [{"tools": False}, {"context_tokens": 64}])
def test_a_fallback_that_cannot_take_the_turn_is_passed_over(lite, second, shop, model, unfit):
    model.script(refuses(401))
    _, code, message = refusal(lite.start(models={"second": unfit}).session().send("Hi"))
    assert (code, "401" in message, second.requests) == ("model_error", True, [])


def test_an_unknown_fallback_is_refused_at_start_up(lite):
    with pytest.raises(SetupError, match="fallback names 'nope'"):
        lite.start(model={"fallback": ["nope"]})
