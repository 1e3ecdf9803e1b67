"""Forks and imports are written in short transactions, and are still whole or not there at all."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chatsvc.storage import indexing, transcripts
from tests.support.api import Chat, ok, refusal
from tests.support.servers import eventually

LONG_TURNS = [(f"part{number} " + "word " * 8000, "ok") for number in range(8)]


class Died(BaseException):
    """Stands for the death of the process: nothing cleans up after it."""


def between_transactions(monkeypatch, action):
    """Runs `action` once, at the first pause between the transactions of a bulk write."""
    actions = [action]
    for module in (transcripts, indexing):
        monkeypatch.setattr(module, "pause", lambda: actions and actions.pop()())


def die():
    raise Died


def test_a_fork_is_hidden_until_it_is_whole_and_blocks_nobody_meanwhile(api, chat, monkeypatch):
    def meanwhile():
        seen.append((len(api.all("sessions")), len(api.admin.all("admin/turns")), chat.say("more")["number"]))

    seen = []
    chat.add(*LONG_TURNS)
    between_transactions(monkeypatch, lambda: ThreadPoolExecutor(1).submit(meanwhile).result())
    fork = Chat(api, ok(api.post(f"{chat.path}/fork"))["id"])
    assert seen == [(1, 8, 9)]
    assert [(turn["message"], turn["reply"]) for turn in fork.turns()] == LONG_TURNS
    assert {session["id"] for session in api.all("sessions", q="part7")} == {chat.id, fork.id}


def test_what_a_dead_worker_left_of_a_fork_is_erased(stack, api, chat, monkeypatch):
    chat.add(*LONG_TURNS)
    between_transactions(monkeypatch, die)
    with pytest.raises(Died):
        api.post(f"{chat.path}/fork")
    assert stack.run("archive", "prune").stdout.startswith("sessions 0")
    stack.sql("UPDATE sessions SET staged_until = 1 WHERE erasing")
    assert stack.run("archive", "prune").stdout.startswith("sessions 1, turns 2")
    assert len(api.admin.all("admin/sessions")) == 1


@pytest.mark.parametrize("erased", ["user", "source"])
def test_a_fork_does_not_outlive_an_erasure_that_came_during_it(stack, api, chat, monkeypatch, erased):
    path = "admin/users/alice" if erased == "user" else chat.path
    chat.add(*LONG_TURNS)
    between_transactions(
        monkeypatch, lambda: ThreadPoolExecutor(1).submit(api.signed_in("alice", "admin").delete, path).result()
    )
    assert api.post(f"{chat.path}/fork").status_code == 404
    assert [stack.sql(f"SELECT count(*) FROM {table}") for table in ("sessions", "search_index")] == [[(0,)]] * 2


@pytest.mark.slow
def test_an_import_whose_worker_died_is_indexed_by_another(stack, api, chat, monkeypatch):
    between_transactions(monkeypatch, die)
    with pytest.raises(Died):
        chat.add(*LONG_TURNS)
    assert (len(chat.turns()), api.all("sessions", q="part7")) == (8, [])
    stack.clock.advance(minutes=2)
    eventually(lambda: api.all("sessions", q="part7"))


def test_a_long_session_survives_export_and_import(full):
    api = full.start()
    api.session().add(*LONG_TURNS).say("hi")
    full.settle()
    exported = api.exported_sessions()
    ok(api.admin.delete("admin/users/alice"))
    assert ok(api.admin.request("POST", "admin/import", exported))["counts"]["turns"] == 9
    assert (api.exported_sessions(), len(api.all("sessions", q="part7"))) == (exported, 1)


@pytest.mark.slow
def test_one_user_gets_only_a_few_costly_requests_at_once(lite, monkeypatch):
    api, go_on, running = lite.start(), threading.Event(), threading.Semaphore(0)
    chat, bobs = api.session().add(*LONG_TURNS), api.signed_in("bob", "developer").session().add(("q", "a"))
    monkeypatch.setattr(transcripts, "pause", lambda: (running.release(), go_on.wait(20)))
    monkeypatch.setattr("chatsvc.limiter.USER_WAIT_SECONDS", 0.01)
    with ThreadPoolExecutor(2) as pool:
        forks = [pool.submit(api.post, f"{chat.path}/fork") for _ in range(2)]
        assert all(running.acquire(timeout=10) for _ in forks)
        for refused in (api.post(f"{chat.path}/fork"), api.get("sessions", q="a"), api.post("markdown", texts=[])):
            assert (refusal(refused)[:2], refused.headers["Retry-After"]) == ((429, "rate_limited"), "1")
        assert chat.send("hi").is_success
        assert bobs.api.get("sessions", q="q").is_success
        go_on.set()
    assert [fork.result().status_code for fork in forks] == [201, 201]


def test_a_fork_copies_its_search_entries(stack, monkeypatch):
    chat = stack.start().session().add(("Die Häuser am 开发票 KT20310077", "Noted."), ("Second", "Kubernetes"))
    monkeypatch.setattr(transcripts, "analyse_turns", lambda rows: {row["number"]: None for row in rows})
    fork = ok(chat.api.post(f"{chat.path}/fork"))["id"]
    for words in ("发票", "20310077", "Kube", "hauser"):
        assert {it["id"] for it in chat.api.all("sessions", q=words)} == {chat.id, fork}
