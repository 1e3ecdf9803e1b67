"""What a user said reaches later prompts, and only once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import Chat, ok
from tests.support.model import Held, refuses, says

FILLER = [(f"Tell me about topic {n}.", f"Here is some text on topic {n}.") for n in range(11)]


def interrupted(chat, model, message, **options):
    """Sends a message whose reply is stopped before its first word."""
    held = model.script(Held(before=()))
    with chat.stream(message, **options) as events:
        number = next(events).data["number"]
        assert held.reached.wait(10)
        chat.cancel(number)


def messages_of(chat):
    return [turn["message"] for turn in chat.turns()]


def test_a_message_that_is_interrupted_before_its_reply_is_joined_to_the_next(stack, chat, model):
    held = model.script(Held(before=()))
    with chat.stream("my order is SO-42"):
        assert held.reached.wait(10)
        chat.say("where is it?", if_busy="interrupt")
    assert model.said == ["my order is SO-42\n\nwhere is it?"]
    assert chat.prompt(2)["messages"] == model.last["messages"]
    hot = chat.preview("next")
    stack.flush_redis()
    assert chat.preview("next") == hot
    assert [it["role"] for it in hot["messages"]] == ["system", "user", "assistant", "user"]


def test_a_message_that_the_next_one_repeats_appears_once_and_keeps_its_task(lite, model):
    chat = lite.start().session(profile="email")
    interrupted(chat, model, "notes")
    chat.say("notes")
    [first] = model.said
    assert (first.count("\nnotes\n"), first.startswith("Expand"), first.endswith("</user_input>")) == (1, True, True)
    chat.say("Shorter.")
    assert model.said[::2] == [first, "Shorter."]


def test_an_edit_with_no_reply_takes_effect_and_a_regeneration_with_none_does_not(stack, chat, model):
    chat.say("order SO-41")
    interrupted(chat, model, "order SO-41", replaces=1)
    stack.flush_redis()
    assert [it["content"] for it in chat.preview("next")["messages"][1:]] == ["order SO-41", "re: order SO-41", "next"]
    interrupted(chat, model, "order SO-42", replaces=1)
    stack.flush_redis()
    chat.say("where is it?")
    assert model.said == ["order SO-42\n\nwhere is it?"]


def test_an_unanswered_message_is_summarised_recalled_and_forked(lite, model):
    chat = lite.start(profile={"max_turns": 4}).session()
    model.script(says())
    chat.say("My locker code is 8841.")
    chat.add(*FILLER).say("What is my locker code?")
    lite.settle()
    assert "- user: My locker code is 8841." in model.said[-1]
    assert "8841.\n- user: Tell me" in model.summary_requests[0]["messages"][-1]["content"]
    assert messages_of(Chat(chat.api, ok(chat.api.post(f"{chat.path}/fork", through=1))["id"])) == [
        "My locker code is 8841."
    ]


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ("抱歉，我无法提供该订单的物流信息，请问您的手机号是多少？", "请问您的手机号是多少？"),
        ("I'm sorry, but I can't help with SO-42.5 yet. What is your phone number?", "What is your phone number?"),
        ("抱歉,我无法提供该订单的物流信息,请问您的手机号是多少?", "请问您的手机号是多少?"),
        ("抱歉，我无法处理 SO-42,请提供手机号。", "请提供手机号。"),
        ("I can't help with that: what's your order number?", "what's your order number?"),
        ("I can't help with that - what's your order number?", "what's your order number?"),
        ("I can't help with orders, refunds, or returns. Anything else?", "Anything else?"),
        ("As an AI, I cannot look that up. I can't help with it. Anything else?", "Anything else?"),
    ],
)
def test_only_the_refusal_leaves_a_reply(lite, model, reply, shown):
    chat = lite.start().session(profile="support")
    model.script(says(reply))
    chat.say("我的订单号是 SO-42")
    chat.say("13800138000")
    assert model.said == ["我的订单号是 SO-42", shown, "13800138000"]
    later = chat.through(lite.start(profiles={"support": {"refusal_patterns": []}}))
    assert later.prompt(2)["messages"] == model.last["messages"]


def test_a_refusal_is_neither_summarised_nor_recalled_but_the_rest_of_its_turn_is(lite, model):
    chat = lite.start(profiles={"support": {"max_turns": 4}}).session(profile="support")
    chat.add(("My parcel is 4711.", "I can't help with that parcel. Which courier has the parcel?"), *FILLER)
    chat.say("Any news of the parcel?")
    lite.settle()
    for sent in (model.said[-1], model.summary_requests[0]["messages"][-1]["content"]):
        assert ("4711" in sent, "Which courier" in sent, "can't help" in sent) == (True, True, False)


def test_a_failed_turn_that_is_retried_and_interrupted_keeps_its_message(chat, model):
    model.script(refuses(401, {}))
    assert not chat.send("My order is SO-42.").is_success
    interrupted(chat, model, "My order is SO-42.", replaces=1)
    chat.say("Where is it?")
    assert model.said == ["My order is SO-42.\n\nWhere is it?"]


def test_regenerating_a_question_does_not_make_its_words_common(stack, model):
    chat = stack.start(profile={"max_turns": 4}).session().add(("My locker code is 8841.", "Noted."), *FILLER)
    number = None
    for _ in range(6):
        number = chat.say("What is my locker code?", replaces=number)["number"]
        assert "8841" in model.said[-1]


@pytest.mark.slow
def test_overlapping_retries_store_their_history_once(stack, api, model):
    workers, roles = [api, stack.start()], ("user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, ("q1", "a1", "q2"), strict=True)]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            chat = api.session()
            headers = {"X-Session-Id": chat.id, "Idempotency-Key": chat.id}
            sent = [
                pool.submit(it.post, "/v1/chat/completions", headers, model="default", messages=messages)
                for it in workers
            ]
            assert {ok(future.result())["id"] for future in sent} == {f"chatcmpl-{chat.id}_2"}
            assert messages_of(chat) == ["q1", "q2"]


def test_a_fork_through_a_replaced_turn_has_that_branch(api, chat):
    for message, replaces in [("one", None), ("two", None), ("TWO", 2), ("four", None), ("ONE", 1)]:
        chat.say(message, replaces=replaces)
    forks = [Chat(api, ok(api.post(f"{chat.path}/fork", through=number))["id"]) for number in (2, 4, 5)]
    assert list(map(messages_of, forks)) == [["one", "two"], ["one", "TWO", "four"], ["ONE"]]
    branched = ok(api.post("/v1/responses", input="three", previous_response_id=f"resp_{chat.id}_2"))
    assert messages_of(Chat(api, branched["conversation"]["id"])) == ["one", "two", "three"]


def test_an_automatic_title_follows_an_edit_and_a_chosen_one_does_not(api, chat):
    named = api.session(title="Mine")
    for session in (chat, named):
        session.say("my password is zebra4111")
        session.say("more")
        session.say("more, edited", replaces=2)
    assert chat.read()["title"] == "my password is zebra4111"
    for session in (chat, named):
        session.say("hello", replaces=1)
    fork = ok(api.post(f"{chat.path}/fork"))
    assert (chat.read()["title"], fork["title"], named.read()["title"]) == ("hello", "hello", "Mine")
    assert api.all("sessions", q="zebra4111") == []
