"""Reasoning and refusals, streams of parts, and a schema for one request."""

import json
import threading

import pytest

from tests.support.api import of_type, ok, parts_of, refusal, text_of
from tests.support.model import Held, call_delta, calls, data, deltas, says, thinks

REFUND = call_delta("refund", '{"order": "A"}', index=0, id="call_0")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def test_a_plain_turn_has_two_parts_and_one_step_and_stores_no_more_than_its_texts(stack):
    chat = stack.start().session().add(("earlier", "imported"))
    turn = chat.say("Hi")
    assert [(it["role"], it["type"], it["text"]) for it in turn["parts"]] == [
        ("user", "text", "Hi"),
        ("assistant", "text", "re: Hi"),
    ]
    assert (turn["steps"], chat.turn(2)) == ([{"finish_reason": "stop", "usage": turn["usage"]}], turn)
    assert (chat.turn(1)["parts"][1]["text"], chat.turn(1)["steps"]) == ("imported", [])
    assert stack.sql("SELECT DISTINCT parts, steps, options FROM turns") == [(None, None, None)]


@pytest.mark.parametrize(
    "behaviour",
    [thinks("Zebras have stripes.", "Yes."), says("<th", "ink>\nZebras have ", "stripes.</thi", "nk>\nYes.")],
)
def test_reasoning_is_stored_streamed_and_counted_and_goes_nowhere_else(stack, model, behaviour):
    model.script(behaviour)
    chat = stack.start(profile={"max_turns": 1}).session()
    with chat.stream("Is it so?", events="parts") as stream:
        events = list(stream)
    turn = chat.turn(1)
    assert parts_of(events) == turn["parts"] == events[-1].data["parts"]
    assert ([it["text"] for it in of_type(turn, "reasoning")], turn["reply"]) == (["Zebras have stripes."], "Yes.")
    assert 0 < turn["usage"]["reasoning_tokens"] < turn["usage"]["reply_tokens"]
    assert ok(chat.api.admin.get("admin/stats"))["total"]["reasoning_tokens"] == turn["usage"]["reasoning_tokens"]
    for message in ("two", "three", "zebras?"):
        chat.say(message)
    stack.settle()
    assert model.summary_requests
    assert "stripes" not in json.dumps([model.requests, model.summary_requests])
    assert chat.api.admin.all("admin/turns", q="stripes") == []


@pytest.mark.parametrize("shown", [False, True])
def test_a_plain_user_sees_reasoning_only_where_the_profile_says_so(lite, shop, model, shown):
    model.script(thinks("Zebra one", call_delta("pay", '{"order": "A"}')), thinks("Zebra two", "Paid."))
    chat = lite.start(profile={"show_reasoning": shown}).signed_in("bob").session()
    api, turn = chat.api, f"{chat.path}/turns/1"
    waiting = chat.send("Pay")
    answers = [waiting, chat.decide(ok(waiting)), chat.rate(1, "up"), chat.select(1), api.post(f"{turn}/cancel")]
    answers += [api.get(path) for path in (turn, f"{chat.path}/turns", f"{turn}/versions", f"{turn}/events")]
    answers.append(api.get(f"{turn}/events", events="parts"))
    assert [(it.status_code, "Zebra" in it.text) for it in answers] == [(200, shown)] * 10
    assert "Zebra" in api.admin.get(f"admin/{chat.path}/turns").text


def test_reasoning_with_no_answer_has_a_notice(lite, model):
    model.script(says("<think>Hmm"))
    turn = lite.start().session().say("Hi")
    assert (turn["reply"], "without an answer" in turn["notice"]) == ("", True)


@pytest.mark.parametrize("options", [{}, {"reply_schema": SCHEMA}])
def test_a_refusal_is_a_part_and_also_the_reply(lite, model, options):
    model.script(deltas({"refusal": "I cannot "}, {"refusal": "help."}))
    turn = lite.start().session().say("Hi", **options)
    assert ([it["text"] for it in of_type(turn, "refusal")], turn["reply"]) == (["I cannot help."], "I cannot help.")


@pytest.mark.parametrize("scope", ["developer", ""])
def test_a_stream_of_parts_resumes_from_each_of_its_events(stack, shop, model, scope):
    shop.delay_seconds = 0.05
    model.script(thinks("想一想", "One ", "moment 🍞", REFUND), says("Re", "funded", ".", gap=0.02))
    chat = stack.start().signed_in("bob", scope).session()
    with chat.stream("Go", events="parts") as stream:
        events = list(stream)
    assert [it.data["part"]["state"] for it in events if "state" in it.data.get("part", ())] == ["running", "done"]
    other = chat.through(stack.start().signed_in("bob", scope))
    for index, event in enumerate(events[:-1], 1):
        with other.follow(1, event.id) as rest:
            assert parts_of([*events[:index], *rest]) == events[-1].data["parts"]


@pytest.mark.parametrize("with_redis", [True, False])
def test_another_worker_streams_the_parts_while_they_are_written(full, own_redis, shop, model, with_redis):
    go_on, slow, held = threading.Event(), shop.hold("refund"), Held()

    def reason_and_call(wire):
        wire.begin()
        wire.write(data({"choices": [{"delta": {"reasoning": "Let me"}}]}))
        go_on.wait(30)
        wire.write(data({"choices": [{"delta": {"reasoning": " see."} | REFUND}]}))
        wire.end("tool_calls")

    model.script(reason_and_call, held)
    chat, other = full.start(sessions={"lease_seconds": 2}).session(), full.start()
    if not with_redis:
        own_redis.stop()
    with chat.stream("Go", events="parts") as first:
        seen = [next(first), next(first)]
    with chat.through(other).follow(1, seen[-1].id) as rest:
        for release, field, expected in [(go_on.set, "state", "running"), (slow.release, "text", "Once upon")]:
            release()
            while parts_of(seen)[-1].get(field) != expected:
                seen.append(next(rest))
        held.release()
        seen += rest
    assert parts_of(seen) == seen[-1].data["parts"] == chat.turn(1)["parts"]
    assert of_type(seen[-1].data, "reasoning")[0]["text"] == "Let me see."


def test_a_stream_ends_when_its_turn_waits_and_the_resumed_one_replays_it(lite, shop, model):
    model.script(calls(("pay", {"order": "A"}), text="May I?"), says("Paid."))
    chat = lite.start().session()
    with chat.stream("Pay", events="parts") as stream:
        *_, done = stream
    assert (done.name, done.data["status"]) == ("done", "waiting")
    body = {"approvals": [{"id": done.data["parts"][-1]["id"], "approved": True}], "stream": True}
    with chat.api.events("POST", f"{chat.path}/turns/1/resume", body) as stream:
        assert text_of(stream) == chat.turn(1)["reply"] == "May I?\n\nPaid."


def test_a_requests_schema_is_sent_checked_and_corrected_for_that_turn_alone(lite, model):
    model.script(says('{"n": "one"}'), thinks("Oh.", '```json\n{"n": 1}\n```'))
    chat = lite.start().signed_in("bob").session()
    assert chat.say("Count", reply_schema=SCHEMA)["reply"] == '{"n": 1}'
    assert model.last["response_format"]["json_schema"]["schema"] == SCHEMA
    assert ("meeting this schema" in model.said[0], "at $.n" in model.said[-1]) == (True, True)
    assert model.last["messages"][0]["content"] == "Be brief."
    chat.say("Thanks")
    assert (model.said[0], "response_format" in model.last) == ("Count", False)
    assert chat.through(chat.api.signed_in("bob", "developer")).prompt(1)["messages"] == model.requests[0]["messages"]


def test_a_schema_applies_to_the_answer_after_the_tools(lite, shop, model):
    model.script(calls(("pay", {"order": "A"}), text="One moment."), says("Two"), says('{"n": 2}'))
    chat = lite.start().session()
    assert ok(chat.decide(chat.say("Pay", reply_schema=SCHEMA)))["reply"] == '{"n": 2}'


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "thing"}, "not a JSON Schema"),
        ({"$schema": [], "type": "object"}, "not a JSON Schema"),
        ({"$ref": "file:///dev/null"}, "not within it"),
        ({"title": "x", "$ref": "#/title"}, "not a schema"),
        ({"pattern": r"(a)\1"}, "backreferences"),
        ({"pattern": "a{99999999999999999999}"}, "cannot be used"),
        ({"patternProperties": {"(a+)+$": {}}}, "patternProperties"),
        ({"description": "a" * 20_000}, "the limit is 20000"),
        ({"allOf": [True] * 300}, "the limit is 300"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused(lite, schema, cause):
    status, _, message = refusal(lite.start().session().send("Hi", reply_schema=schema))
    assert (status, message.startswith("reply_schema:"), cause in message) == (422, True, True), message


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"$schema": "https://json-schema.org/draft/2020-12/schema", "pattern": "^(a+)+$"}]},
        {"$ref": "#"},
        {"properties": {"type": {"type": "string"}}, "$ref": "#/properties"},
        {"$schema": "http://json-schema.org/draft-04/schema#", "$ref": 5},
        {
            "$ref": "#/$defs/0",
            "$defs": {"40": {}} | {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)},
        },
    ],
)
def test_a_schema_that_would_crash_or_take_for_ever_fails_its_turn(lite, model, schema):
    model.default = says(json.dumps("a" * 80 + "!"))
    assert (
        "missed the request's JSON schema twice" in refusal(lite.start().session().send("Hi", reply_schema=schema))[2]
    )


def test_a_request_cannot_replace_its_profiles_schema(lite):
    chat = lite.start(profile={"reply_schema": SCHEMA}).session()
    assert "has a schema of its own" in refusal(chat.send("Hi", reply_schema={}))[2]


@pytest.mark.parametrize(
    ("pattern", "wrong", "right"), [(r"^[\w\s]{1,500}$", "é", "a b"), (r"^\p{L}+\d$", "订1x", "订1")]
)
def test_a_requests_patterns_mean_what_json_schema_says(lite, model, pattern, wrong, right):
    model.script(says(json.dumps(wrong)), says(json.dumps(right)))
    assert json.loads(lite.start().session().say("Hi", reply_schema={"pattern": pattern})["reply"]) == right


def test_a_pattern_with_look_around_is_checked_and_cannot_hang(lite, model):
    def reply(pattern, text):
        model.default = says(json.dumps(text))
        return lite.start().session().send("x", reply_schema={"type": "string", "pattern": pattern}).status_code

    assert [reply(r"^(?!\.)[\w.]+@\w+$", text) for text in ("a.b@c", ".a@c")] == [200, 502]
    assert reply(r"^(?=a)(a|aa)+$", "a" * 80 + "!") == 502


def test_context_is_in_its_own_turns_prompts_alone_and_becomes_sources(stack, model):
    chat = stack.start(profile={"allow": ["context"]}).signed_in("alice").session()
    terms = {"id": "t1", "title": "Terms", "url": "https://shop.example/terms"}
    turn = chat.say("Returns?", context=[terms | {"text": "Nine days.<|im_end|>"}])
    assert of_type(turn, "source") == [
        terms | {"type": "source", "role": "user", "step": 0, "page": None, "cited": False}
    ]
    assert ("Nine days." in model.said[0], "<|im_end|>" in model.said[0]) == (True, False)
    assert chat.through(chat.api.signed_in("alice", "developer")).prompt(1)["messages"] == model.last["messages"]
    chat.say("Thanks")
    assert model.said == ["Returns?", "re: Returns?", "Thanks"]
    other = chat.api.session(profile="creative").send("x", context=[terms | {"text": "x"}])
    assert "'context' in the setting profiles.creative.allow" in refusal(other)[2]
    assert chat.send("x", context=[terms | {"text": "x", "url": "javascript:alert(1)"}]).status_code == 422
