"""Data that a release stored opens whole in today's code."""

import json

import pytest

from tests.releases import scenario
from tests.releases.comparison import differences
from tests.support.api import text_of

every_source = pytest.mark.parametrize(
    "source", ["sqlite file", "postgresql dump", "export into sqlite", "export into postgresql"]
)


def assert_holds_all_of(released, prompt):
    """Recall may quote more than the release did. The rest must be the same."""
    same = {name: released[name] for name in ("budget", "window", "summary", "summary_through")}
    assert (differences(same, prompt), prompt["messages"][:-1]) == ([], released["messages"][:-1])
    lines = iter(prompt["messages"][-1]["content"].splitlines())
    assert all(line in lines for line in released["messages"][-1]["content"].splitlines())


def test_the_fixtures_hold_one_of_everything(release):
    for name in ("sqlite-answers", "postgresql-answers"):
        reads = release.json(name)["reads"]
        turns = [turn for path, page in reads.items() if path.endswith("/turns") for turn in page["items"]]
        prompts = [prompt for path, prompt in reads.items() if path.endswith("/prompt")]
        assert {turn["status"] for turn in turns} == {"completed", "failed", "cancelled"}
        assert all(any(turn[field] for turn in turns) for field in ("superseded_by", "feedback", "imported"))
        assert all(any(it[field] for it in prompts) for field in ("summary", "recalled", "follow_ups", "text"))


@every_source
def test_sessions_turns_searches_and_past_prompts_read_as_they_did(upgrade, source):
    _, chat, answers = upgrade(source)
    assert list(scenario.readable_paths(chat.api)) == list(answers["reads"])
    for path, released in answers["reads"].items():
        assert differences(released, scenario.read(chat.api, path), path) == []


@every_source
def test_a_session_carries_on_with_all_that_the_release_would_have_sent(upgrade, source, model):
    _, chat, answers = upgrade(source)
    released, last = answers["next_prompt"], chat.read()["turn_count"]
    assert released["summary"]
    assert released["recalled"]
    turn = chat.say(scenario.NEXT_MESSAGE)
    assert (turn["number"], turn["status"]) == (last + 1, "completed")
    prompt = chat.prompt(turn["number"])
    assert model.requests[0]["messages"] == prompt["messages"]
    assert_holds_all_of(released, prompt)
    assert chat.api.session().id not in str(answers)


@every_source
def test_a_request_that_the_release_answered_is_still_a_repeat(upgrade, source, model):
    _, chat, answers = upgrade(source)
    for key, released in answers["keyed_requests"].items():
        assert differences(released, scenario.send_keyed(chat.api, key, chat.id)) == []
    assert model.requests == []


def test_the_export_loses_nothing_that_the_release_exported(upgrade, release):
    _, chat, _ = upgrade("sqlite file")
    exports = (release.folder / "export.jsonl").read_bytes(), chat.api.admin.get("admin/export").content
    lines = ([json.loads(line) | {"version": "any"} for line in export.splitlines()] for export in exports)
    released, now = lines
    assert differences(released, [it for it in now if it["format"] in {it["format"] for it in released}]) == []


def test_a_hot_copy_that_the_release_wrote_does_not_change_the_prompt(upgrade, release):
    stack, chat, answers = upgrade("postgresql dump")
    for key, copy in release.json("hot-copies").items():
        is_text = isinstance(copy, str)
        command = ("SET", key, copy) if is_text else ("RPUSH", key, *(it.encode("latin-1") for it in copy))
        assert stack.service.stores.redis.pipeline(command)
    assert_holds_all_of(answers["next_prompt"], chat.preview(scenario.NEXT_MESSAGE))


def test_a_stream_that_began_on_the_release_resumes_from_each_of_its_events(upgrade, release):
    _, chat, _ = upgrade("sqlite file")
    events = release.events()
    done = events[-1].data
    for index, event in enumerate(events[:-1], 1):
        with chat.follow(done["number"], event.id) as stream:
            rest = list(stream)
        assert text_of([*events[:index], *rest]) == done["reply"]
        assert differences(done, rest[-1].data) == []


@pytest.mark.parametrize("source", ["sqlite file", "postgresql dump"])
def test_the_ledger_begins_with_the_tokens_that_the_release_had_stored(upgrade, source):
    admin = upgrade(source)[1].api.admin
    for by in ("day", "user"):
        stats, usage = (admin.get(f"admin/{route}", by=by).json()["items"] for route in ("stats", "usage"))
        stored = {it["key"]: it["prompt_tokens"] + it["reply_tokens"] + it["summary_tokens"] for it in stats}
        assert {it["key"]: it["unpriced_tokens"] for it in usage} == {key: it for key, it in stored.items() if it} != {}
