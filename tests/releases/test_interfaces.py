"""Everything that a release offered to programs is still offered."""

import pytest

from tests.releases import interface, scenario
from tests.releases.comparison import differences
from tests.releases.surface import client_members, metric_names, openapi_facts
from tests.support.api import ok, parse_events, text_of

# These differ between any two turns.
VARYING = {"session_id", "number", "model", "created_at", "finished_at", "first_token_ms"}


@pytest.mark.parametrize("kind", ["settings", "commands"])
def test_every_released_name_exists(release, kind):
    assert set(release.json("names")[kind]) - set(interface.describe()[kind]) == set()


def test_every_python_name_that_the_releases_docs_show_exists(release):
    released = release.json("names")["python"]
    if release.folder.name == "4fc1290":  # it also recorded names that its docs never showed
        released = [name for name in released if name.startswith(("extract_", "ReplyRules"))]
    never_shown = {"ReplyRules.boundary"}  # it was recorded with its class
    assert set(released) - never_shown - set(interface.describe()["python"]) == set()


def test_client_js_has_every_released_member(release, lite):
    assert set(release.json("names")["client.js"]) - set(client_members(lite.start())) == set()


def test_every_released_metric_is_reported_with_its_labels(release, lite, model):
    lite.base |= scenario.settings_for(model)
    api = lite.start()
    chat = api.session().add(*[("question", "answer")] * 4)
    chat.say("one more")
    lite.settle()
    assert set(release.json("names")["metrics"]) - set(metric_names(api)) == set()


def test_every_released_route_and_field_exists_and_no_new_input_is_required(release, lite):
    released, current = (openapi_facts(it) for it in (release.json("openapi"), ok(lite.start().get("/openapi.json"))))
    assert {fact for fact in released - current if not fact.endswith("must be sent")} == set()
    released_routes = {tuple(fact.split()[:2]) for fact in released}
    required = {fact for fact in current - released if fact.endswith("must be sent")}
    # A field that is required within a new, optional one asks nothing of an old client.
    within = {fact: fact.rpartition(".")[0] for fact in required}
    required = {fact for fact in required if any(old.startswith(within[fact]) for old in released)}
    assert {fact for fact in required if tuple(fact.split()[:2]) in released_routes} == set()


def test_a_stream_has_the_released_events(release, lite, model):
    start, *deltas, done = release.events()
    new_start, *new_deltas, new_done = parse_events([scenario.raw_stream(lite.start().session(), model)])
    for old, new in [(start, new_start), (deltas[-1], new_deltas[-1]), (done, new_done)]:
        assert (old.name, old.id, old.data.keys() - new.data.keys()) == (new.name, new.id, set())
    for old, new in [(start, new_start), (done, new_done)]:
        assert differences({name: value for name, value in old.data.items() if name not in VARYING}, new.data) == []
    assert text_of(new_deltas) == text_of(deltas)
    assert {event.name for event in new_deltas} == {"delta"}


def test_the_comparison_allows_new_fields_and_nothing_else():
    released = {"items": [{"reply": "a", "error": None}]}
    assert differences(released, {"items": [{"reply": "a", "error": None, "parts": []}]}) == []
    for broken in ([], [{"reply": "b", "error": None}], [{"reply": "a"}]):
        assert differences(released, {"items": broken})
