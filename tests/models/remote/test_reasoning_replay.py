"""What a server wants back, and what it will not take back. Neither may cost the conversation its history."""

import pytest

from tests.support.api import ok, refusal, text_of
from tests.support.model import call_delta, calls, deltas, refuses, says
from tests.support.openai_api import said
from tests.support.responses_model import message, responds

LOOK_UP = call_delta("look_up", '{"order": "A"}', index=0, id="call_1")
SIGNED = {"reasoning_details": [{"type": "reasoning.text", "text": "Hm.", "signature": "sig"}]}
STAND_IN = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def error(text):
    return refuses(400, {"error": {"message": text}})


def replies(request):
    return [it for it in request["messages"] if it["role"] == "assistant"]


def refusing(is_bad, wording):
    return lambda wire: (error(wording) if is_bad(wire.body) else says("ok"))(wire)


@pytest.fixture
def chat(lite, shop):
    return lite.start(model={"context_tokens": 2**17}).session().add(("My name is Ann.", "Hello, Ann."))


def has_history(chat, turn, model):
    return (turn["omitted"]["turns"], turn["notice"], model.said[0]) == (0, None, "My name is Ann.")


def test_reasoning_that_is_refused_is_dropped_first(chat, model):
    model.script(deltas(SIGNED, LOOK_UP), says("Found."))
    chat.say("Look.")
    model.default = refusing(lambda body: "sig" in str(body), "Invalid `signature` in `thinking` block")
    assert has_history(chat, turn := chat.say("And?"), model)
    assert (len(model.requests), chat.prompt(turn["number"])["messages"]) == (4, model.last["messages"])
    model.script(error("Invalid"), deltas(SIGNED, LOOK_UP))
    assert has_history(chat, chat.say("Again."), model)


@pytest.mark.parametrize(
    ("wording", "is_enough"),
    [
        ("The `reasoning_content` in the thinking mode must be passed back to the API.", lambda it: it is not None),
        ("thinking is enabled but reasoning_content is missing in assistant tool call message at index 2", bool),
    ],
)
def test_a_server_that_wants_reasoning_on_every_reply_gets_it(chat, model, wording, is_enough):
    model.script(calls(("look_up", {"order": "A"})))
    model.default = refusing(
        lambda body: not all(is_enough(it.get("reasoning_content")) for it in replies(body)), wording
    )
    assert has_history(chat, chat.say("Look."), model)
    model.requests.clear()
    assert (has_history(chat, chat.say("And?"), model), len(model.requests)) == (True, 1)


def test_mistrals_thinking_goes_back_as_it_came(chat, model):
    chunk = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    model.script(deltas({"content": [chunk]}, {"content": "One moment."}, LOOK_UP), says("Found."))
    chat.say("Look.")
    assert replies(model.last)[-1]["content"] == [chunk, {"type": "text", "text": "One moment."}]


def test_gemini_gets_a_stand_in_signature_for_another_models_call_and_keeps_its_own(chat, model):
    def lacks_one(body):
        return any("extra_content" not in call for it in replies(body) for call in it.get("tool_calls", ()))

    own = {"google": {"thought_signature": "own"}}
    unsigned = error("Function call is missing a thought_signature in functionCall parts.")
    model.script(deltas(LOOK_UP), unsigned, deltas(call_delta("look_up", '{"order": "B"}', extra_content=own)))
    model.default = refusing(lacks_one, "Function call is missing a thought_signature.")
    assert has_history(chat, chat.say("Look."), model)
    assert [it["tool_calls"][0]["extra_content"] for it in replies(model.last)[1:]] == [STAND_IN, own]


def test_no_signature_is_dropped_within_a_turn_whose_thinking_outgrows_the_budget(lite, shop, model):
    details = [{"type": "reasoning.text", "text": "Hm. " * 9}, {"type": "reasoning.encrypted", "data": "sig"}]
    usage = {"prompt_tokens": 500, "completion_tokens": 3000, "completion_tokens_details": {"reasoning_tokens": 2990}}
    model.script(*[deltas({"reasoning_details": details}, LOOK_UP, usage=usage)] * 2)
    chat = lite.start().session()
    chat.say("Look.")
    assert [it["reasoning_details"] for it in replies(model.last)] == [details[1:]] * 2
    assert chat.prompt(1)["follow_ups"][-1]["messages"] == model.last["messages"]


@pytest.mark.parametrize("reports", [True, False])
def test_a_model_that_thinks_unseen_is_given_room_at_once(lite, model, reports):
    def answer(wire):
        used = min(wire.body["max_tokens"], 1502)
        usage = {"prompt_tokens": 20, "completion_tokens": used} if reports else None
        (says("Hi.", usage=usage) if used == 1502 else says(finish="length", usage=usage))(wire)

    model.default = answer
    chat = lite.start().session()
    assert ([chat.say(text)["reply"] for text in "ab"], len(model.requests)) == (["Hi."] * 2, 3)


def test_a_refusal_that_only_less_history_cures_is_never_silent(chat, model):
    model.default = refusing(lambda body: "Ann" in str(body), "No.")
    turn = chat.say("Hi.")
    assert (turn["omitted"]["turns"], "did not take the whole prompt" in turn["notice"]) == (1, True)


def test_commentary_stays_apart_from_the_answer_and_goes_back_with_its_phase(lite, model):
    model.default = responds(*message("Let me add that up.", "commentary"), *message("It is 42.", "final_answer"))
    chat = lite.start(model={"api": "responses"}).session()
    with chat.stream("Sum?") as events:
        assert text_of(events) == chat.turn(1)["reply"] == "Let me add that up.\n\nIt is 42."
    body = {"model": "default", "messages": said("Sum?"), "stream": True}
    with chat.api.events("POST", "/v1/chat/completions", body) as events:
        pieces = [it.data["choices"][0]["delta"].get("content", "") for it in events if it.data != "[DONE]"]
    assert "".join(pieces) == "Let me add that up.\n\nIt is 42."
    chat.through(lite.start(model={"api": "responses"})).say("Sure?")
    assert [(it["content"], it["phase"]) for it in model.last["input"] if it["role"] == "assistant"] == [
        ("Let me add that up.", "commentary"),
        ("It is 42.", "final_answer"),
    ]


def test_only_the_answer_must_meet_the_schema(lite, model):
    model.default = responds(*message("Let me {add} that up.", "commentary"), *message('{"sum": 42}', "final_answer"))
    chat = lite.start(model={"api": "responses"}).session()
    assert (chat.say("Sum?", reply_schema={"type": "object"})["reply"], len(model.requests)) == ('{"sum": 42}', 1)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "refund", "arguments": {"order": "A"}}\n</tool_call>',
        '<tool_call>{"arguments": {"order": "a very long reference to an order"}, "name": "refund"}</tool_call>',
        '[TOOL_CALLS][{"name": "refund", "arguments": {"order": "A"}}]',
        '{"name": "refund", "parameters": {"order": "A"}}',
        '<function=refund>{"order": "A"}</function>',
    ],
)
def test_a_call_that_comes_as_text_is_neither_run_nor_taken_for_an_answer(chat, model, shop, text):
    model.script(says(text), says(f"It would look like this: {text}"), says(text.replace("refund", "dance")))
    assert ("tool call as text" in refusal(chat.send("Refund A."))[2], shop.calls) == (True, [])
    assert all(chat.send("Show me one.").is_success for _ in range(2))


def test_anyone_may_lower_the_cap_on_a_reply_but_not_raise_it(lite, model):
    def ask(cap):
        return user.post("/v1/chat/completions", model="default", messages=said(f"Hi, {cap}."), max_tokens=cap)

    user = lite.start().signed_in("bob")
    assert (ok(ask(100))["object"], model.last["max_tokens"], ask(2000).status_code) == ("chat.completion", 100, 403)
