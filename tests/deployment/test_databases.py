"""Databases as operators really have them: behind a pooler, frozen, full, old or oddly configured."""

import resource
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from chatsvc.domain.errors import StorageUnavailable
from tests.support.api import ok, refusal
from tests.support.model import Held
from tests.support.servers import PgBouncer, PostgreSQL, Redis, eventually

SETTINGS = """SELECT current_setting('statement_timeout'), current_setting('idle_in_transaction_session_timeout'),
    current_setting('jit'), current_setting('enable_seqscan'), current_setting('TimeZone'),
    current_setting('DateStyle'), (SELECT count(*) FROM pg_prepared_statements)"""


@pytest.mark.parametrize("server_connections", [1, pytest.param(3, marks=pytest.mark.long)])
def test_everything_works_behind_pgbouncer_and_nothing_leaks_to_its_other_clients(full, model, server_connections):
    direct = full.base["database_url"]
    full.postgresql.query(f"ALTER DATABASE {direct.rpartition('/')[2]} SET DateStyle = 'SQL, DMY'")
    pooled = full.cleanup.enter_context(PgBouncer(full.postgresql, server_connections)).url(direct)
    full.base["database_url"] = pooled
    node = full.serve(workers=2, profile={"max_turns": 2}, limits={"turns_per_minute": 99, "tokens_per_day": 99_999})

    def converse(user):
        chat = node.api.signed_in(user, "developer").session()
        for message in ("My badge is B-77.", "a", "b", "c", "Which badge?"):
            chat.say(message, key=message)
        ok(chat.api.post(f"{chat.path}/fork"))
        eventually(lambda: chat.preview("next")["summary"])
        return chat.prompt(5)["recalled"][0], len(chat.api.all("sessions", q="badge"))

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(converse, "abcdef")) == {(1, 2)}
    assert ok(node.api.get("/readyz"))["status"] == "ok"
    assert "ok    database" in full.run("doctor").stdout
    assert node.events("database_unavailable") == []
    assert full.postgresql.query(SETTINGS, pooled) == full.postgresql.query(SETTINGS, direct)


def test_a_date_style_that_is_not_iso_works(full):
    full.postgresql.query(f"ALTER DATABASE {full.base['database_url'].rpartition('/')[2]} SET DateStyle = 'German'")
    full.clock.set("2026-03-04T10:00:00Z")
    chat = full.start().session()
    chat.say("hi")
    assert chat.turn(1)["created_at"] == "2026-03-04T10:00:00Z"


@pytest.mark.long
def test_a_frozen_postgresql_gets_503_and_not_a_hang(lite):
    server = lite.cleanup.enter_context(PostgreSQL())
    chat = lite.serve(database_url=server.url()).api.session()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: chat.api.session().say("hi"), range(6)))  # so that there are open connections
        with server.frozen():
            answers = list(pool.map(lambda ask: ask(), [lambda: chat.send("hi"), lambda: chat.api.get("/readyz")]))
    assert [refusal(answer)[:2] for answer in answers] == [(503, "storage_unavailable")] * 2
    eventually(lambda: chat.send("hi").is_success)


@pytest.mark.parametrize("fault", ["ALTER DATABASE {} SET default_transaction_read_only = on", "DROP TABLE jobs"])
def test_a_database_that_takes_no_turns_is_not_reported_as_ok(full, fault):
    api, url = full.start(), full.base["database_url"]
    full.postgresql.query(fault.format(url.rpartition("/")[2]), url)
    full.service.stores.database.engine.dispose()
    assert api.get("sessions").is_success
    assert "not written" in refusal(api.get("/readyz"))[2]
    assert "FAIL  database" in full.run("doctor").stdout


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.long
def test_a_sqlite_file_that_cannot_grow_can_be_read_and_is_reported(lite, model):
    node = lite.serve(sessions={"lease_seconds": 1}, log_level="error")
    chat, held = node.api.session(), model.script(Held())
    [worker] = node.children()
    with chat.stream("one") as events:
        assert held.reached.wait(10)
        resource.prlimit(worker, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        held.release()
        assert list(events)[-1].data["status"] == "failed"
    eventually(lambda: chat.turns()[0]["status"] == "failed")
    assert chat.turn(1)["message"] == "one"
    assert all(node.api.admin.get(f"admin/{path}").is_success for path in ("stats", "export", "turns?status=failed"))
    assert "not written" in refusal(node.api.get("/readyz"))[2]
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert node.api.get("/readyz").is_success
    assert chat.say("two")["number"] == 2


def test_a_statement_has_a_time_limit(stack):
    stack.start()
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    with pytest.raises(StorageUnavailable), stack.service.stores.database.snapshot(0.1) as connection:
        connection.exec_driver_sql(endless)


def test_an_old_sqlite_is_named_at_start_up(lite, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    assert "SQLite 3.35 or later" in lite.run("migrate").stderr


def test_a_redis_without_the_commands_of_version_6_works(lite):
    hidden = [part for name in ("GETEX", "HELLO") for part in ("--rename-command", name, "")]
    chat = lite.start(redis_url=lite.cleanup.enter_context(Redis(*hidden)).url).session()
    hits = chat.api.metric('chatsvc_hot_reads_total{result="hit"}')
    chat.say("one")
    chat.say("two")
    assert chat.api.metric('chatsvc_hot_reads_total{result="hit"}') == hits + 1


@pytest.mark.parametrize(
    "settings",
    [
        {"database_url": "postgresql://me:Blue@kettle77@127.0.0.1:1/chat"},
        {"database_url": "postgresql://me:Blue@kettle77/x@127.0.0.1:1/chat"},
        {"database_url": "postgresql://me:Blue@kettle77?x@127.0.0.1:1/chat"},
        {"database_url": "postgresql://me@server:Blue@kettle77@127.0.0.1:1/chat"},
        {"database_url": "postgresql://me:Blue@kettle?a=77@127.0.0.1:1/chat"},
        {"redis_url": "redis://:77/Bluekettle@127.0.0.1:1/0"},
        {"model": {"base_url": "http://me:Blue/kettle77@127.0.0.1:1/v1"}},
    ],
)
def test_no_part_of_a_password_that_needs_encoding_is_printed(lite, settings):
    output = lite.run("chat", **settings).output
    assert ("ncode" in output, "Blue" in output, "kettle" in output) == (True, False, False)
