"""Tools that the client runs, over chat completions and responses."""

import pytest

from tests.support.api import Chat, ok, refusal, states
from tests.support.model import calls, refuses, says
from tests.support.openai_api import CHAT_WEATHER, WEATHER, ResendingClient, output, respond, said, text_of_response

OSLO, ROME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})


def roles(request):
    return [message["role"] for message in request["messages"][1:]]


@pytest.fixture
def plain(stack):
    return stack.start(profile={"allow": ["tools", "instructions"]}).signed_in("alice")


def test_a_round_of_calls_is_one_turn_whose_prompts_can_be_rebuilt(plain, model):
    client = ResendingClient(plain, options={"tools": [CHAT_WEATHER]})
    model.script(calls(OSLO, ROME, text="Looking."), calls(OSLO), says("Both sunny."))
    first = client.send(*said("Weather?"))
    assert (first["content"], [it["function"]["arguments"] for it in first["tool_calls"]]) == (
        "Looking.",
        ['{"city": "Oslo"}', '{"city": "Rome"}'],
    )
    assert client.answer_calls()["content"] is None
    assert client.answer_calls() == {"role": "assistant", "content": "Both sunny.", "refusal": None}
    [turn], prompt = client.chat.turns(), client.chat.through(plain.signed_in("alice", "developer")).prompt(1)
    assert (turn["reply"], states(turn)) == ("Looking.\n\nBoth sunny.", ["done"] * 3)
    assert [it["messages"] for it in (prompt, *prompt["follow_ups"])] == [it["messages"] for it in model.requests]


def test_each_request_brings_the_tools_and_instructions_for_its_steps(plain, model):
    other = WEATHER | {"name": "forecast"}
    model.script(calls(OSLO))
    first = respond(
        plain, input="Weather?", tools=[WEATHER], tool_choice="required", instructions="One.", metadata={"n": "1"}
    )
    answers = [output(first["output"][0], "sunny")]
    second = respond(plain, input=answers, previous_response_id=first["id"], tools=[other], instructions="Two.")
    assert [
        (it["tools"][0]["function"]["name"], it.get("tool_choice"), it["messages"][0]["content"][-4:])
        for it in model.requests
    ] == [
        ("weather", "required", "One."),
        ("forecast", None, "Two."),
    ]
    for response in (first, second):
        assert ok(plain.get(f"/v1/responses/{response['id']}")) | {"completed_at": 0} == response | {"completed_at": 0}
    turn = Chat(plain, first["conversation"]["id"]).turn(1)
    assert first["usage"]["input_tokens"] + second["usage"]["input_tokens"] == turn["usage"]["prompt_tokens"]
    assert ok(plain.get(f"/v1/responses/{second['id']}/input_items"))["data"][0]["output"] == "sunny"
    assert plain.get(f"/v1/responses/{first['id']}-7").status_code == 404


def test_an_agent_may_take_more_steps_than_one_request_may(lite, model):
    client = ResendingClient(lite.start(profile={"max_steps": 2}), options={"tools": [CHAT_WEATHER]})
    model.default = calls(OSLO)
    client.say("Go on and on.")
    for _ in range(5):
        assert client.answer_calls()["tool_calls"]
    assert len(client.chat.turn(1)["steps"]) == 6


@pytest.mark.parametrize(
    ("choice", "sent", "offered"),
    [
        ("none", "none", 2),
        (
            {"type": "function", "function": {"name": "weather"}},
            {"type": "function", "function": {"name": "weather"}},
            2,
        ),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CHAT_WEATHER]}}, "required", 1),
    ],
)
def test_the_choice_of_tool_is_passed_on(lite, model, choice, sent, offered):
    tools = [CHAT_WEATHER, {"type": "function", "function": {"name": "other"}}]
    ResendingClient(lite.start(), options={"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}).say(
        "x"
    )
    assert (model.last["tool_choice"], len(model.last["tools"]), model.last["parallel_tool_calls"]) == (
        sent,
        offered,
        False,
    )


def test_every_call_needs_its_output(plain, model):
    model.script(calls(OSLO, ROME))
    first = respond(plain, input="Weather?", tools=[WEATHER])
    half, stray = [output(first["output"][0], "sunny")], [output({"call_id": "stray"}, "x")]
    for named, body in {
        first["output"][1]["call_id"]: {"input": half, "previous_response_id": first["id"]},
        "no output for the call": {"input": [*said("Weather?"), *first["output"], *half]},
        "'stray'": {"input": stray, "conversation": first["conversation"]},
    }.items():
        assert named in refusal(plain.post("/v1/responses", **body))[2]
    assert Chat(plain, first["conversation"]["id"]).turn(1)["status"] == "waiting"


@pytest.mark.parametrize("way", ["history", "previous", "conversation", "header"])
def test_outputs_may_come_together_with_the_next_message(plain, model, way):
    model.script(calls(OSLO))
    first = respond(plain, input="Weather?", tools=[WEATHER])
    new, session_id = [output(first["output"][0], "sunny"), *said("Thanks")], first["conversation"]["id"]
    whole = [*said("Weather?"), *first["output"], *new]
    if way == "header":
        ok(plain.post("/v1/chat/completions", {"X-Session-Id": session_id}, model="default", messages=whole))
    else:
        ways = {"history": {"input": whole}, "previous": {"previous_response_id": first["id"]}}
        respond(plain, **{"input": new} | ways.get(way, {"conversation": session_id}))
    assert (model.last["messages"][3]["content"], len(Chat(plain, session_id).turns())) == ("sunny", 2)


def test_other_outputs_for_the_same_call_make_a_version_or_a_fork(plain, model):
    model.script(calls(OSLO))
    first = respond(plain, input="Weather?", tools=[WEATHER])

    def answer(text):
        return respond(plain, input=[output(first["output"][0], text)], previous_response_id=first["id"])

    sunny, rainy = answer("sunny"), answer("rainy")
    assert (text_of_response(rainy), roles(model.last)) == ("re: rainy", ["user", "assistant", "tool"])
    assert [it["reply"] for it in Chat(plain, sunny["conversation"]["id"]).turns()] == ["re: rainy"]
    assert text_of_response(ok(plain.get(f"/v1/responses/{sunny['id']}"))) == "re: sunny"
    assert (answer("snowy")["conversation"] != first["conversation"], roles(model.last)[-1]) == (True, "tool")


def test_the_services_own_calls_are_hidden_and_a_retry_never_repeats_them(lite, shop, model):
    client = ResendingClient(lite.start(), options={"tools": [CHAT_WEATHER]})
    model.script(
        calls(OSLO, ("look_up", {"order": "1"})), calls(("refund", {"order": "1"})), refuses(500), says("Done.")
    )
    assert [it["function"]["name"] for it in client.send(*said("Go"))["tool_calls"]] == ["weather"]
    with pytest.raises(AssertionError, match="answered 500"):
        client.answer_calls()
    assert client.answer_calls()["content"] == client.back_to(2).answer_calls()["content"] == "Done."
    assert (shop.names, len(model.requests), client.say("Thanks").stored) == (
        ["look_up", "refund"],
        4,
        ["Go", "Thanks"],
    )


def test_calls_that_took_place_elsewhere_are_history(api, model):
    call = {"id": "call_0", "type": "function", "function": {"name": "weather", "arguments": "not json"}}
    step = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "content": "sunny"},
    ]
    messages = [*said("Weather?"), *step, *step]
    assert ResendingClient(api.signed_in("alice")).try_sending(messages).status_code == 403
    client = ResendingClient(api)
    assert client.send(*messages)["content"] == "re: sunny"
    assert roles(model.last) == ["user", "assistant", "tool", "assistant", "tool"]
    assert client.chat.prompt(1)["messages"] == model.last["messages"]
    assert client.say("More").stored == ["Weather?", "More"]
    exported = api.admin.get("admin/export").content
    api.delete(client.chat.path)
    assert ok(api.admin.request("POST", "admin/import", exported))["problems"] == []
