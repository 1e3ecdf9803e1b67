"""Responses with `store: false`."""

import pytest

from tests.support import uploads
from tests.support.api import refusal
from tests.support.model import Held, calls, refuses
from tests.support.openai_api import WEATHER, data_url, output, replied, respond, said, text_of_response
from tests.support.servers import eventually

TABLES = ("sessions", "turns", "files", "frames", "search_index", "summaries")


def test_nothing_is_stored_of_a_message_its_files_or_its_calls(stack, model):
    api = stack.start(profile={"allow": ["unstored", "tools", "history"]}).signed_in("alice")
    files = [
        {"type": "input_image", "image_url": data_url(uploads.image())},
        {"type": "input_file", "filename": "a.txt", "file_data": data_url(b"The code is zebra.", "text/plain")},
    ]
    history = [*said(files), *replied("Seen."), *said("Weather?")]
    model.script(calls(("weather", {"city": "Oslo"})))
    first = respond(api, input=history, tools=[WEATHER], store=False)
    second = respond(api, input=[*history, *first["output"], output(first["output"][0], "sunny")], store=False)
    assert (text_of_response(second), second["store"], second["conversation"]) == ("re: sunny", False, None)
    assert (len(uploads.images_in(model.last)), "zebra" in str(model.last)) == (1, True)
    assert [stack.sql(f"SELECT count(*) FROM {table}") for table in TABLES] == [[(0,)]] * len(TABLES)
    assert (
        stack.redis(lambda redis: redis.keys("chatsvc:{*")),
        api.get(f"/v1/responses/{first['id']}").status_code,
    ) == ([], 404)


def test_it_has_to_be_allowed_and_allows_nothing_else(lite):
    def message(allow, **body):
        api = lite.start(profile={"allow": allow}).signed_in("alice")
        return refusal(api.post("/v1/responses", store=False, **body))[2]

    assert "'unstored' in the setting profiles.default.allow" in message([], input="x")
    assert "'history' in" in message(["unstored"], input=[*said("q"), *replied("a"), *said("x")])


def test_a_profiles_own_tools_are_never_run_off_the_record(lite, shop):
    assert "always recorded" in refusal(lite.start().post("/v1/responses", input="x", store=False))[2]


def test_it_reads_an_earlier_response_and_leaves_its_session_alone(api, model):
    first = respond(api, input="one")
    second = respond(api, input="two", previous_response_id=first["id"])
    for previous, seen in ((first, ["one", "aside"]), (second, ["one", "two", "aside"])):
        respond(api, input="aside", previous_response_id=previous["id"], store=False)
        assert model.said[::2] == seen
    assert [it["turn_count"] for it in api.all("sessions")] == [2]


@pytest.mark.parametrize(
    ("limit", "code"), [("turns_per_minute", "rate_limited"), ("tokens_per_day", "quota_exceeded")]
)
def test_it_counts_towards_the_users_limits(lite, limit, code):
    api = lite.start(limits={limit: 1})
    respond(api, input="x", store=False)
    assert refusal(api.post("/v1/responses", input="x", store=False))[1] == code


def test_the_model_stops_when_the_client_leaves_and_a_failure_names_no_session(lite, model):
    api, held = lite.start(limits={"running_turns": 1}), model.script(Held(), refuses(500))
    with api.events("POST", "/v1/responses", {"input": "x", "store": False, "stream": True}) as events:
        next(event for event in events if event.name == "response.output_text.delta")
        assert api.post("/v1/responses", input="x", store=False).status_code == 503
    assert held.abandoned.wait(10)
    failed = eventually(lambda: (it := api.post("/v1/responses", input="x", store=False)).status_code != 503 and it)
    assert (failed.status_code, "session_id" in failed.json()["error"]) == (502, False)
