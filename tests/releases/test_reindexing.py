"""Migrating rebuilds the search index of 0.1.0, so that every old turn is found by today's rules."""

import pytest

from chatsvc.storage.indexing import Indexer
from tests.releases import scenario
from tests.releases.conftest import RELEASES, load_data
from tests.support.openai_api import ResendingClient, replied, said

pytestmark = pytest.mark.parametrize("source", ["sqlite file", "postgresql dump"])
[FIRST_RELEASE] = [folder for folder in RELEASES if folder.name == "4fc1290"]


@pytest.fixture
def old_stack(request, source, model):
    return load_data(request, FIRST_RELEASE, source, scenario.settings_for(model))[0]


def assert_everything_is_found(api):
    # The release's own index did not find SO-2026-0042 by "20260042", or simplified Chinese by traditional.
    assert all(api.admin.all("admin/turns", q=text) for text in ("上海", "SO-2026-0042", "20260042", "lockers"))
    assert [session["title"] for session in api.admin.all("admin/sessions", q="導入")] == ["导入"]
    for session in api.admin.all("admin/sessions"):
        for turn in api.admin.all(f"admin/sessions/{session['id']}/turns"):
            found = api.admin.all("admin/turns", q=turn["message"], session_id=session["id"])
            assert turn["number"] in [it["number"] for it in found]


def test_migrating_shows_its_progress_and_ends_with_every_turn_findable(old_stack):
    result = old_stack.run("migrate")
    assert [line.rpartition("sessions left: ")[2] for line in result.stderr.splitlines()] == ["5", "0"]
    assert old_stack.run("migrate", "--check").exit_code == 0
    assert_everything_is_found(old_stack.start())


@pytest.mark.parametrize("command", [["migrate"], ["archive", "reindex"]])
def test_a_rebuild_that_was_cut_short_is_reported_and_then_finished(old_stack, monkeypatch, command):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Indexer, "index_session", interrupt)
        assert old_stack.run("migrate").exit_code == 1
    for refused in (old_stack.run("migrate", "--check"), old_stack.run("archive", "turns")):
        assert (refused.exit_code, "5 sessions that are not indexed" in refused.stderr) == (1, True)
    assert old_stack.run(*command).exit_code == old_stack.run("migrate", "--check").exit_code == 0
    assert_everything_is_found(old_stack.start())


def test_a_history_that_the_release_stored_is_recognised_when_a_client_resends_it(old_stack):
    api = old_stack.start().signed_in("张三@example.com")
    client = ResendingClient(api, [*said("明天天气怎么样？"), *replied("晴。")]).say("后天呢？")
    assert [session["id"] for session in api.all("sessions")] == [client.session_id]
