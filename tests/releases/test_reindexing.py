"""The release's search index is rebuilt, and nothing is unfindable meanwhile."""

import pytest

from tests.releases import scenario
from tests.support.servers import eventually

databases = pytest.mark.parametrize("source", ["sqlite file", "postgresql dump"])


# Only the new index finds SO-2026-0042 by "20260042".


def found(api, *searches):
    return [[(it["session_id"], it["number"]) for it in api.admin.all("admin/turns", q=text)] for text in searches]


@databases
def test_old_entries_serve_until_the_command_has_replaced_them(upgrade, source, monkeypatch):
    monkeypatch.setattr("chatsvc.app.REBUILD_PAUSE_SECONDS", 600)
    stack, chat, _ = upgrade(source)
    searches = ("上海", "SO-2026-0042", "lockers", "Friday")
    before = found(chat.api, *searches)
    assert all(before)
    assert 1 in chat.preview(scenario.NEXT_MESSAGE)["recalled"]
    assert "still being rebuilt" in stack.run("doctor").stdout
    assert found(chat.api, "20260042") == [[]]

    result = stack.run("archive", "reindex")
    assert ("sessions left: " in result.stderr, "up to date" in result.stdout) == (True, True)
    assert found(chat.api, *searches) == before
    assert all(found(chat.api, "20260042"))
    assert [session["title"] for session in chat.api.admin.all("admin/sessions", q="導入")] == ["导入"]


@databases
def test_a_running_service_rebuilds_it_and_shows_its_progress(upgrade, source, logged):
    _, chat, _ = upgrade(source)

    def progress():
        return [entry["sessions_left"] for entry in logged if entry["event"] == "reindexing"]

    eventually(lambda: progress()[-1:] == [0])
    assert progress()[0] > 0
    assert all(found(chat.api, "20260042"))
