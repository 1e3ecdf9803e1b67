"""A reply that was cut off can be continued, natively and by a chat UI that resends it."""

import pytest

from tests.support.api import ok, refusal, text_of
from tests.support.model import Held, calls, refuses, says
from tests.support.openai_api import replied, said

CUT = says("Step one is", finish="length")
WHOLE = "Step one is to mix."


def go_on(chat, number, key=None, **body):
    return chat.api.post(f"{chat.path}/turns/{number}/continue", key and {"Idempotency-Key": key}, **body)


def replies(chat):
    return [turn["reply"] for turn in chat.turns()]


@pytest.fixture
def cut(lite, model):
    model.script(CUT)
    chat = lite.start().signed_in("bob").session()
    chat.say("How?")
    return chat


def test_the_longer_reply_takes_the_turns_place(stack, model):
    model.script(CUT, says(" to", finish="length"), says(" mix."))
    chat = stack.start().session()
    chat.say("How?")
    assert ok(go_on(chat, 1, "k")) == ok(go_on(chat, 1, "k"))
    with chat.api.events("POST", f"{chat.path}/turns/2/continue", {"stream": True}) as events:
        assert text_of(events) == WHOLE
    assert (model.said[:2], chat.prompt(3)["messages"]) == (["How?", "Step one is to"], model.last["messages"])
    assert (replies(chat), chat.turn(3)["finish_reason"]) == ([WHOLE], "stop")
    chat.say("And then?")
    assert model.said == ["How?", WHOLE, "And then?"]


@pytest.mark.parametrize(
    ("begun", "pieces", "whole"),
    [
        ("Take eggs. Step one is", ["Step one", " is to mix."], "Take eggs. Step one is to mix."),
        ("First, beat the eggs thor", ["beat the eggs thoroughly."], "First, beat the eggs thoroughly."),
        ("先打鸡蛋，然后加入", ["然后", "加入面粉。"], "先打鸡蛋，然后加入面粉。"),
        ("It was very", [" very good."], "It was very very good."),
        ("[\n" + "1, 0, 0, 0, 1,\n" * 3 + "1, 0, 0, 0, 1,", ["1, 0, 0, 0, 1,\n" * 5], "[" + "\n1, 0, 0, 0, 1," * 8),
    ],
)
def test_words_that_the_model_repeats_are_dropped(lite, model, begun, pieces, whole):
    model.script(says(begun, finish="length"), says(*pieces, gap=0.01))
    chat = lite.start().session()
    assert ok(go_on(chat, chat.say("How?")["number"]))["reply"] == whole


def test_a_raw_prompt_simply_ends_with_the_reply(lite, model):
    model.script(CUT, says(" to mix."))
    chat = lite.start(model={"template": "chatml"}).session()
    assert ok(go_on(chat, chat.say("How?")["number"]))["reply"] == WHOLE
    assert model.last["prompt"].endswith("assistant\nStep one is")


def test_the_short_reply_stays_if_the_model_fails_or_is_stopped(cut, model):
    model.script(refuses(500), held := Held(before=()), says(" to mix."))
    assert go_on(cut, 1).status_code == 502
    with cut.api.events("POST", f"{cut.path}/turns/1/continue", {"stream": True}):
        assert held.reached.wait(10)
        cut.cancel(3)
    assert (cut.turn(1)["superseded_by"], ok(go_on(cut, 1))["reply"]) == (None, WHOLE)


def test_only_the_last_reply_and_only_one_that_was_cut_off(cut):
    cut.say("Never mind.")
    assert (refusal(go_on(cut, 1))[0], refusal(go_on(cut, 2))[0], refusal(go_on(cut, 3))[0]) == (409, 422, 404)
    assert go_on(cut.through(cut.api.signed_in("eve")), 1).status_code == 404
    assert len(cut.turns()) == 2


def test_no_tool_runs_again_and_no_text_is_lost_if_it_fails(lite, model, shop):
    model.script(calls(("refund", {"order": "A"}), text="On it."), CUT, refuses(500), says(" to mix."))
    chat = lite.start().signed_in("bob").session()
    assert go_on(chat, chat.say("Refund A.")["number"]).status_code == 502
    assert replies(chat) == ["On it.\n\nStep one is"]
    assert (ok(chat.resume(2))["reply"], shop.names) == (f"On it.\n\n{WHOLE}", ["refund"])


def test_the_hook_sees_the_whole_reply(lite, model, receiver):
    model.script(CUT, says(" to mix."))
    chat = lite.start(profile={"after_reply": receiver.url}).session()
    assert ok(go_on(chat, chat.say("How?")["number"]))["reply"] == receiver.bodies[-1]["text"] == WHOLE


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("names_session", [False, True])
def test_a_chat_ui_resends_it_as_the_last_message_and_gets_the_rest(lite, model, stream, names_session):
    def send(messages):
        body = {"model": "default", "messages": messages, "stream": stream}
        if not stream:
            return ok(user.post("/v1/chat/completions", headers, **body))["choices"][0]["message"]["content"]
        with user.events("POST", "/v1/chat/completions", body, headers) as events:
            return "".join(it.data["choices"][0]["delta"].get("content", "") for it in events if it.data != "[DONE]")

    user = lite.start().signed_in("bob")
    headers = {"X-Session-Id": user.session().id} if names_session else None
    model.script(says("Hello."), CUT, says(" to", " mix."))
    messages = [*said("Hi."), *replied(send(said("Hi."))), *said("How?")]
    assert send([*messages, *replied(send(messages))]) == " to mix."
    send([*messages, *replied(WHOLE), *said("Thanks.")])
    [session] = user.all("sessions")
    assert [it["reply"] for it in user.all(f"sessions/{session['id']}/turns")] == ["Hello.", WHOLE, "re: Thanks."]
    for reply in ("Hello.", "Made up"):
        ending = user.post("/v1/chat/completions", headers, model="default", messages=[*said("Hi."), *replied(reply)])
        assert "cut off" in refusal(ending)[2]


def resend_cut_reply(api, *more):
    def complete(*messages):
        response = api.post("/v1/chat/completions", model="default", messages=[*said("How?"), *messages])
        return ok(response)["choices"][0]["message"]["content"]

    return complete(*replied(complete()), *more)


def test_a_system_message_may_follow_the_resent_reply(lite, model):
    model.script(CUT, says(" to mix."))
    assert resend_cut_reply(lite.start(), {"role": "system", "content": "[Continue your last message.]"}) == " to mix."


def test_a_chat_ui_gets_the_whole_notice_if_a_hook_blocks_the_longer_reply(lite, model, receiver):
    model.script(CUT, says(" to mix."))
    receiver.answer = lambda _: {"action": "block" if len(receiver.bodies) > 1 else "allow"}
    assert resend_cut_reply(lite.start(profile={"after_reply": receiver.url})) == "\n\nThe reply was withheld."


def test_the_instructions_still_apply(lite, model):
    model.script(CUT, says(" to mix."))
    chat = lite.start().session()
    ok(chat.api.post("/v1/responses", conversation=chat.id, instructions="Answer in French.", input="How?"))
    ok(go_on(chat, 1))
    assert "French" in model.last["messages"][0]["content"]
    assert lite.sql("SELECT options FROM turns WHERE number = 2") == [(None,)]


def test_a_reply_that_has_outgrown_the_window_is_continued_from_its_end(lite, model):
    pieces = [f" w{number}" * 900 for number in range(6)]
    model.script(*(says(piece, finish="length") for piece in pieces))
    chat = lite.start().session()
    turn = chat.say("Write.")
    for _ in pieces[1:]:
        turn = ok(go_on(chat, turn["number"]))
    assert turn["reply"] == "".join(pieces).strip()
