import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from chatsvc.storage.search import index
from tests.support.api import ok
from tests.support.model import Held
from tests.support.servers import eventually


def test_erasing_a_user_answers_with_counts_and_spares_the_others(stack, fill):
    api, _, bobs, _ = fill(stack)
    counts = ok(api.admin.delete("admin/users/alice"))
    assert counts == dict(sessions=2, turns=9, summaries=2, search_entries=11, hot_keys=2, files=0, memories=0)  # noqa: C408
    assert [turn["session_id"] for turn in api.admin.all("admin/turns")] == [bobs.id] * 2
    assert stack.run("archive", "erase", "--session", bobs.id, input="n\n").exit_code == 1
    assert stack.run("archive", "erase", "--user", "bob@example.com", "--yes").stdout.startswith("sessions 1, turns 2")
    for table in ("sessions", "turns", "summaries", "frames", "search_index", "passages"):
        assert stack.sql(f"SELECT count(*) FROM {table}") == [(0,)]
    assert stack.redis(lambda redis: redis.keys()) == []


def test_a_name_with_a_slash_can_be_erased(lite):
    api = lite.node().api
    api.signed_in("https://idp.example.com/张三").session()
    assert ok(api.admin.delete("admin/users/https%3A%2F%2Fidp.example.com%2F张三"))["sessions"] == 1


@pytest.mark.slow
def test_erasing_from_another_process_stops_the_running_turn(stack, chat, model):
    held = model.script(Held())
    with chat.stream("hi"):
        assert held.reached.wait(10)
        stack.run("archive", "erase", "--session", chat.id, "--yes")
        assert held.abandoned.wait(10)
    assert stack.sql("SELECT count(*) FROM search_index") == [(0,)]


@pytest.mark.slow
def test_closing_waits_until_an_erased_turn_has_looked_at_its_queue(lite, model, monkeypatch):
    def slowly(session):
        began.set()
        time.sleep(0.5)
        queues.append(queued(session))
        return queues[-1]

    chat, held, began, queues = lite.start().session(), model.script(Held()), threading.Event(), []
    queued = lite.service.stores.turns.queued
    monkeypatch.setattr(lite.service.stores.turns, "queued", slowly)
    with chat.stream("hi"):
        assert held.reached.wait(10)
        lite.run("archive", "erase", "--session", chat.id, "--yes")
        assert began.wait(10)
    lite.service.close()
    assert queues == [[]]


def test_an_erasure_that_is_cut_short_is_hidden_and_then_completed(stack, api, chat, monkeypatch):
    chat.add(*[("q", "a")] * 1200)
    batches, remove = iter([True]), index.remove_entries
    with monkeypatch.context() as crash:
        crash.setattr("chatsvc.storage.transcripts.ERASE_SECONDS", 0)
        crash.setattr(index, "remove_entries", lambda *where: remove(*where) if next(batches, False) else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            stack.run("archive", "erase", "--session", chat.id, "--yes")
    assert (api.all("sessions"), api.admin.all("admin/turns"), api.admin.get("admin/export").text) == ([], [], "")
    assert stack.run("archive", "prune").stdout.startswith("sessions 1, turns 1196")


@pytest.mark.long
def test_the_service_erases_what_has_been_idle_with_many_workers(stack):
    api, settings = stack.start(), {"sessions": {"delete_after_days": 30}}
    stack.clock.set("2020-01-01T00:00:00Z")
    chats = [api.session().add(("q", "a")) for _ in range(60)]
    stack.clock.fixed = None
    chats[7].say("still in use")
    assert stack.run("archive", "prune", "--dry-run").stdout == "due: sessions 0, turns 0\n"
    assert stack.run("archive", "prune", "--dry-run", **settings).stdout == "due: sessions 59, turns 59\n"
    assert len(api.all("sessions")) == 60
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: stack.start(**settings), range(3)))
    eventually(lambda: len(api.all("sessions")) == 1)
    assert len(chats[7].turns()) == 2


def test_deleted_sessions_can_be_kept_for_admins_alone(stack):
    api = stack.start(sessions={"keep_deleted": True})
    chat = api.session()
    chat.say("evidence", key="k")
    api.delete(chat.path)
    assert (api.get(chat.path).status_code, chat.send("x").status_code, api.all("sessions", q="evidence")) == (
        404,
        404,
        [],
    )
    assert api.session().say("fresh", key="k")["reply"] == "re: fresh"
    stack.run("archive", "prune")
    [kept] = api.admin.all("admin/sessions", status="deleted", q="evidence")
    assert kept["deleted_at"]
    assert ok(api.admin.delete(f"admin/{chat.path}"))["turns"] == 1


@pytest.mark.slow
def test_erased_words_leave_sqlites_files(lite):
    api = lite.start()
    others = [api.session().add(*[(f"word{batch}x{n} " * 3, "kept") for n in range(1000)]) for batch in range(10)]
    chat = api.session()
    chat.say("My card is zq4111222233334444.")
    others[0].say("later")

    def traces():
        return sum(file.read_bytes().count(b"4111222233334444") for file in lite.base["data_dir"].glob("chatsvc.db*"))

    assert traces()
    api.delete(chat.path)
    lite.run("archive", "prune")
    assert not traces()
    assert [session["id"] for session in api.all("sessions", q="word7x77")] == [others[7].id]


@pytest.mark.parametrize("user", ["/root", "a\nb", "a//b/", "a?b#c%", ".."])
def test_a_user_with_any_name_can_be_erased_over_http(lite, user):
    node = lite.node() if user == "a\nb" else None
    api = node.api if node else lite.start()
    for path in [f"admin/users?user={quote(user)}", *[f"admin/users/{quote(user, safe='')}"] * (user != "..")]:
        api.signed_in(user).session()
        assert ok(api.admin.delete(path))["sessions"] == 1
