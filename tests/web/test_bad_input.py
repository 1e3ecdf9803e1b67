import re

import pytest

from tests.support.api import ok, refusal
from tests.support.model import says


@pytest.mark.parametrize("text", ["a\x00b", "a\ud83db"])
def test_text_that_cannot_be_stored_is_refused_by_field(api, chat, text):
    chat.say("one")
    answers = {
        "message": chat.send(text),
        "title": api.post("sessions", title=text),
        "profile": api.post("sessions", profile=text),
        "metadata": api.request("PATCH", chat.path, {"metadata": {"a": [{text: 1}]}}),
        "comment": chat.rate(1, "up", text),
        "turns.0.reply": api.post(f"{chat.path}/import", turns=[{"message": "q", "reply": text}]),
        "messages": api.post("/v1/chat/completions", model="default", messages=[{"role": "user", "content": text}]),
    }
    for field, response in answers.items():
        status, code, message = refusal(response)
        assert (status in (400, 422), code, message.partition(":")[0]) == (True, "invalid_request", field)
    assert chat.say("two")["number"] == 2


def test_nul_in_a_query_or_a_path_is_no_crash(api):
    assert refusal(api.get("sessions", q="a\x00"))[2].startswith("q:")
    assert refusal(api.admin.get("admin/turns", user="a\x00"))[2].startswith("user:")
    assert refusal(api.admin.delete("admin/users/a%00"))[0] == 422
    assert refusal(api.get("sessions/a%00"))[0] == 404


def test_a_models_broken_text_is_repaired_and_the_next_turn_works(chat, model):
    model.script(says("a\x00", "\ud83d", "\ude00", "\udc00z\ud83d"))
    assert chat.say("one")["reply"] == "a\ufffd😀\ufffdz\ufffd"
    assert chat.say("two")["status"] == "completed"


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b'"{\\"message\\": \\"hi\\"}"', 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        ('{"message": "你好"}'.encode("gbk"), 400, "UTF-8"),
        (b"[" * 100_000, 400, "nested"),
        (b"", 422, "message"),
        (b'{"message": 5}', 422, "message"),
        (b'{"message": " \\n"}', 422, "message"),
        (b'{"message": "hi", "user": "bob"}', 422, "user"),
        (b'{"message": "hi", "\\ud800": 1}', 422, ""),
        (b'{"message": "hi", "replaces": 99999999999999999999}', 422, "replaces"),
        (b'{"message": "hi", "if_busy": "queue"}', 422, "if_busy"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_gets_an_error_that_names_the_cause(lite, body, status, cause):
    chat = lite.start().session()
    answer = refusal(chat.api.request("POST", f"{chat.path}/turns", body))
    assert answer[:2] == (status, "invalid_request")
    assert cause in answer[2]
    assert chat.read()["turn_count"] == 0


def test_a_body_may_have_a_byte_order_mark_and_any_content_type(lite):
    chat = lite.start().session()
    body, headers = '{"message": "你好"}'.encode("utf-8-sig"), {"Content-Type": "application/x-www-form-urlencoded"}
    assert ok(chat.api.request("POST", f"{chat.path}/turns", body, headers))["message"] == "你好"


def test_metadata_has_limits(lite):
    api = lite.start()
    for body in (
        b'{"a": NaN}',
        b'{"a": 1e999}',
        b'{"a": %s}' % (b"[" * 40 + b"]" * 40),
        b'{"a": "%s"}' % (b"x" * 20000),
    ):
        assert refusal(api.request("POST", "sessions", b'{"metadata": %s}' % body))[2].startswith("metadata:")


def test_bad_parameters_are_named(api, chat):
    for name, value in [("limit", 0), ("limit", 201), ("order", "up"), ("cursor", "junk"), ("cursor", "WzFlOTk5XQ")]:
        assert refusal(api.get(f"{chat.path}/turns", **{name: value}))[2].startswith(f"{name}:")
    assert refusal(api.get(f"{chat.path}/turns/{10**30}"))[0] == 404
    assert refusal(api.get("/nowhere"))[:2] == (404, "not_found")
    assert refusal(api.request("PUT", "sessions"))[0] == 405


def test_a_huge_message_is_refused_by_its_characters(lite):
    chat = lite.start().session()
    assert refusal(chat.send(" " * 1_000_000 + "a")) == (
        413,
        "message_too_long",
        "message: it has 1000001 characters; the limit is 100000.",
    )


def test_a_message_over_the_budget_is_refused_with_both_counts(lite, model):
    api = lite.start(model={"context_tokens": 200}, profile={"reply_tokens": 100})
    for response in (
        api.session().send("word " * 200),
        api.post("expansions", profile="default", message="word " * 200),
    ):
        status, code, message = refusal(response)
        assert (status, code) == (413, "message_too_long")
        assert re.search(r"takes 223 tokens; the budget is 100\..* 200, from the settings.*context_tokens", message)
    assert [session["turn_count"] for session in api.all("sessions")] == [0]
    assert model.requests == []


def test_a_large_body_is_refused_with_or_without_a_length(lite):
    node = lite.node(limits={"request_bytes": 2000})
    for content in (b" " * 3000, iter([b"{}", b" " * 3000])):
        response = node.http.post(
            "/api/v1/sessions", content=content, headers={"Authorization": f"Bearer {node.api.token}"}
        )
        assert refusal(response)[:2] == (413, "request_too_large")


@pytest.mark.parametrize("item", [b"1", b"[]", b'"\\\\"', b'{"a":"\\""}'])
def test_a_body_with_too_many_values_is_refused_unparsed(lite, item):
    body = b'{"model":"default","messages":[' + b",".join([item] * 150_000) + b"]}"
    response = lite.start().request("POST", "/v1/chat/completions", body)
    assert refusal(response) == (413, "request_too_large", "body: it has more than 100000 JSON values.")


def test_punctuation_inside_text_does_not_count_as_values(lite):
    chat = lite.start().session().add(*[('\\",[{' * 15_000, "\\")] * 8)
    assert chat.read()["turn_count"] == 8


def test_many_faults_get_one_short_error(lite):
    api = lite.start()
    assert refusal(api.post("/v1/chat/completions", model="a", messages=[1] * 50_000))[2].startswith("messages.0: ")
    assert "50000 fields" in refusal(api.post("sessions", **{f"k{n}": 1 for n in range(50_000)}))[2]


def test_zero_is_a_value_like_any_other(lite, model):
    def complete(**fields):
        return api.post("/v1/chat/completions", model="default", messages=[{"role": "user", "content": "a"}], **fields)

    api = lite.start()
    assert refusal(complete(top_k=0)) == refusal(complete(top_k=1))
    assert (complete(seed=0).status_code, model.last["seed"]) == (200, 0)
    assert complete(top_p=0, temperature=0, frequency_penalty=0, presence_penalty=0.0, logprobs=False).is_success
    assert (model.last["top_p"], model.last["temperature"]) == (0, 0)
