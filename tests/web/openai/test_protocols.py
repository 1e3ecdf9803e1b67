"""The official client, with every answer checked against its types."""

import openai
import pytest

from tests.support.api import Chat
from tests.support.model import Held, refuses, says
from tests.support.openai_api import said
from tests.support.servers import eventually

HISTORY = [{"role": "Human", "content": "q"}, {"role": "ai", "content": [{"type": "text", "text": "a"}]}]


def test_chat_completions_start_a_session_and_carry_it_on(node, user, model):
    assert {"default", "support"} < {it.id for it in user.models.list()}
    raw = user.chat.completions.with_raw_response.create(model="default", messages=said("one"))
    assert raw.parse().choices[0].message.content == "re: one"
    session = {"X-Session-Id": raw.headers["X-Session-Id"]}
    options = {"extra_headers": session, "stream_options": {"include_usage": True}}
    with user.chat.completions.stream(model="default", messages=said("two"), **options) as stream:
        final = stream.get_final_completion()
    assert (final.choices[0].message.content, final.choices[0].finish_reason) == ("re: two", "stop")
    assert final.usage.prompt_tokens == Chat(node.api, session["X-Session-Id"]).turn(2)["usage"]["prompt_tokens"]
    assert model.said == ["one", "re: one", "two"]
    with pytest.raises(openai.BadRequestError, match="profile is 'default'"):
        user.chat.completions.create(model="creative", messages=said("three"), extra_headers=session)


def test_history_instructions_and_sampling_are_for_developers(node, user, developer, model):
    supplied = [
        {"messages": [*HISTORY, *said("x")]},
        {"messages": [{"role": "developer", "content": "Rhyme."}, *said("x")]},
        {"messages": said("x"), "temperature": 0, "max_completion_tokens": 7},
    ]
    for options in supplied:
        with pytest.raises(openai.PermissionDeniedError):
            user.chat.completions.create(model="default", **options)
    assert node.api.all("sessions") == []
    for options in supplied:
        developer.chat.completions.create(model="default", **options)
    with_history, instructed, sampled = model.requests
    assert [message["content"] for message in with_history["messages"]] == ["Be brief.", "q", "a", "x"]
    assert instructed["messages"][0]["content"] == "Be brief.\n\nRhyme."
    assert (sampled["temperature"], sampled["max_tokens"]) == (0, 7)


def test_a_client_that_resends_the_whole_history_does_not_double_it(developer, model):
    session, messages = {"X-Session-Id": developer.conversations.create().id}, list(HISTORY)
    for text in ("one", "two", "three"):
        messages += said(text)
        answer = developer.chat.completions.create(model="default", messages=messages, extra_headers=session)
        messages.append(answer.choices[0].message.model_dump())
    assert model.said[::2] == ["q", "one", "two", "three"]


@pytest.mark.parametrize(
    ("stored", "resent", "expected"),
    [
        ("abc", "ab", "abz"),
        ("abcdefghijklm", "a", "az"),
        ("abc", "bc", "abcz"),
        ("ak", "akbk", "akbkz"),
        ("c", "abcd", "cdz"),
        ("ab", "xy", "abxyz"),
        ("abc", "axy", None),
    ],
)
def test_resent_history_is_lined_up_with_the_session(lite, model, stored, resent, expected):
    api = lite.start()
    chat = api.session().add(*[(letter, letter.upper()) for letter in stored])
    messages = [it for letter in resent for it in (*said(letter), {"role": "assistant", "content": letter.upper()})]
    body = {"model": "creative", "messages": [*messages, *said("z")]}
    response = api.post("/v1/chat/completions", {"X-Session-Id": chat.id}, **body)
    assert "".join(turn["message"] for turn in chat.turns()) == (expected or stored)
    if expected:
        assert ("".join(model.said[::2]), chat.read()["profile"]) == (expected, "creative")
    else:
        assert "departs from others" in response.json()["error"]["message"]


def test_what_cannot_be_honoured_is_refused_by_name(developer, model):
    def with_part(**part):
        return {"input": [{"role": "user", "content": [part]}]}

    for named, options in {
        "'web_search' are not supported": {"input": "x", "tools": [{"type": "web_search"}]},
        "no other URL is fetched": with_part(type="input_image", image_url="https://example.com/a.png"),
        "not base64": with_part(type="input_file", file_data="abcde"),
        "input_audio": with_part(type="input_audio"),
        "'1' awaits an output": {"input": [{"type": "function_call_output", "call_id": "1", "output": ""}]},
        "web_search_call": {"input": [{"type": "web_search_call"}]},
        "last message should be the user's": {"input": HISTORY},
        "max_tool_calls": {"input": "x", "max_tool_calls": 1},
        "tool_choice": {"input": "x", "tool_choice": {"type": "function", "name": "missing"}},
        "background": {"input": "x", "store": False, "background": True},
        "there is none called 'gpt-4'": {"input": "x", "model": "gpt-4"},
    }.items():
        with pytest.raises(openai.BadRequestError, match=named):
            developer.responses.create(**options)
    with pytest.raises(openai.BadRequestError, match="send it as instructions"):
        developer.conversations.create(items=[{"role": "system", "content": "x"}])
    for name, value in {"n": 2, "logprobs": True, "logit_bias": {"1": 1}, "functions": [{"name": "f"}]}.items():
        with pytest.raises(openai.BadRequestError, match=f"{name}: not supported"):
            developer.chat.completions.create(model="default", messages=said("x"), **{name: value})
    assert model.requests == []


def test_a_failed_turn_is_not_sent_again_by_the_client(user, model):
    model.default = refuses(500)
    with pytest.raises(openai.InternalServerError):
        user.chat.completions.create(model="default", messages=said("x"))
    assert len(model.requests) == 1
    with pytest.raises(openai.APIError, match="answered 500"):
        list(user.chat.completions.create(model="default", messages=said("x"), stream=True))
    assert list(user.responses.create(input="x", stream=True))[-1].type == "response.failed"


def test_a_conversation_has_items_that_page_both_ways(node, user, developer, model):
    conversation = user.conversations.create(metadata={"topic": "x"})
    user.responses.create(model="creative", conversation=conversation.id, input="one")
    added = developer.conversations.items.create(conversation.id, items=HISTORY)
    user.responses.create(conversation={"id": conversation.id}, input=said("two"))
    assert (model.said[::2], model.last["temperature"]) == (["one", "q", "two"], 0.6)
    for limit in (1, 3):
        for order, step in (("asc", 1), ("desc", -1)):
            items = user.conversations.items.list(conversation.id, limit=limit, order=order)
            assert [item.content[0].text for item in items][::step] == ["one", "re: one", "q", "a", "two", "re: two"]
    assert user.conversations.items.retrieve(added.data[1].id, conversation_id=conversation.id) == added.data[1]
    assert user.conversations.update(conversation.id, metadata={"a": "b"}) == user.conversations.retrieve(
        conversation.id
    )
    assert Chat(node.api, conversation.id).read()["metadata"] == {"a": "b"}
    assert user.conversations.delete(conversation.id).deleted
    with pytest.raises(openai.NotFoundError):
        user.conversations.retrieve(conversation.id)


def test_an_older_previous_response_branches(user, model):
    first = user.responses.create(model="default", input="one")
    once = {"input": "two", "previous_response_id": first.id, "extra_headers": {"Idempotency-Key": "k"}}
    second = user.responses.create(**once)
    assert (user.responses.create(**once), second.conversation) == (second, first.conversation)
    branch = user.responses.create(input="other", previous_response_id=first.id)
    assert (model.said[::2], branch.conversation != first.conversation) == (["one", "other"], True)
    user.responses.create(input="three", previous_response_id=second.id)
    assert model.said[::2] == ["one", "two", "three"]


def test_a_response_streams_and_says_when_it_was_cut_off(user, model):
    with user.responses.stream(model="default", input="one") as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(it.delta for it in events if it.type == "response.output_text.delta") == final.output_text == "re: one"
    )
    assert user.responses.retrieve(final.id).output_text == "re: one"
    model.script(says("Half", finish="length"))
    cut = user.responses.create(input="two")
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "Half")


def test_a_background_response_is_followed_and_cancelled(user, model):
    held = model.script(Held())
    response = user.responses.create(input="one", background=True)
    assert response.status == "in_progress"
    eventually(lambda: user.responses.retrieve(response.id).output_text)
    cancelled = user.responses.cancel(response.id)
    assert (cancelled.status, cancelled.output_text, held.abandoned.wait(10)) == ("cancelled", "Once upon", True)
    assert list(user.responses.retrieve(response.id, stream=True))[-1].response == cancelled
