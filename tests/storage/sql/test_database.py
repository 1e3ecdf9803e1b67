"""A batch of statements behaves the same on both databases."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import psycopg
import pytest
import sqlalchemy as sa

from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.sql.schema import UtcDateTime
from chatsvc.storage.sql.statements import Statement
from tests.support.api import refusal
from tests.support.model import Held
from tests.support.servers import PgBouncer

INSERT = Statement(
    "INSERT INTO things VALUES (:id, :data, :document, :at)", data=sa.LargeBinary, document=sa.JSON, at=UtcDateTime
)
THINGS = sa.Table(
    "things",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("data", sa.LargeBinary),
    sa.Column("document", sa.JSON),
    sa.Column("at", UtcDateTime),
)


@pytest.fixture
def database(stack):
    stack.start(database_pool_size=1)
    THINGS.create(stack.service.stores.database.engine)
    return stack.service.stores.database


def insert(number, data=None, document=None, at=None):
    return INSERT.bind(id=number, data=data, document=document, at=at)


def stored(database):
    with database.read() as connection:
        return [tuple(row) for row in connection.execute(THINGS.select().order_by("id"))]


def test_bytes_json_and_times_arrive_unchanged(database):
    row = (1, bytes(range(256)), {"名": [True, None, 1.5, "it's"]}, datetime(2026, 12, 25, 8, tzinfo=UTC))
    _, [count] = database.execute_batch([insert(*row), Statement("SELECT count(*) AS things FROM things").bind()])
    assert (stored(database), count.things) == ([row], 1)


def test_a_fetched_row_is_the_one_that_sqlalchemy_reads(database):
    row = (1, bytes(range(256)) * 8000, {"名": "100%"}, datetime(2026, 12, 25, 8, tzinfo=UTC))
    database.execute_batch([insert(*row), insert(2)])
    query = Statement.of(THINGS.select().where(THINGS.c.id >= sa.bindparam("least")).order_by("id").limit(5))
    assert [tuple(it) for it in database.fetch(query.bind(least=1))] == stored(database) == [row, (2, None, None, None)]
    assert database.fetch(Statement("SELECT '100%' AS share, :a || :a AS twice").bind(a="%s")) == [("100%", "%s%s")]


def test_a_batch_is_one_transaction_behind_a_pooler_and_leaves_no_setting_behind(full):
    pooler = full.cleanup.enter_context(PgBouncer(full.postgresql, server_connections=1))
    full.start(database_url=(url := pooler.url(full.base["database_url"])))
    THINGS.create((database := full.service.stores.database).engine)
    with pytest.raises(Conflict):
        database.execute_batch([insert(1), insert(1)])
    database.execute_batch([insert(2)])
    assert [row[0] for row in stored(database)] == [2]
    settings = "current_setting('enable_seqscan'), current_setting('statement_timeout')"
    left = f"SELECT {settings}, count(*) FROM pg_prepared_statements"
    assert full.postgresql.query(left, url) == [("on", "0", 0)]


@pytest.mark.slow
def test_a_worker_that_cannot_keep_up_refuses_new_turns_and_finishes_the_others(stack, model):
    def keep_the_database_busy():
        while not is_over:
            with database.write():
                time.sleep(0.05)

    api, held = stack.start(database_pool_size=1), model.script(Held())
    database, late, is_over = stack.service.stores.database, api.session(), False
    with api.session().stream("one") as events, ThreadPoolExecutor(3) as pool:
        held.reached.wait(10)
        try:
            for _ in range(3):
                pool.submit(keep_the_database_busy)
            time.sleep(0.2)
            assert refusal(late.send("two"))[:2] == (503, "overloaded")
            held.release()
            assert [*events][-1].data["status"] == "completed"
        finally:
            is_over = True
    assert late.say("two")["number"] == 1


def test_a_conflict_undoes_the_whole_batch_and_the_connection_works_on(database):
    for _ in range(3):
        with pytest.raises(Conflict):
            database.execute_batch([insert(1), insert(1), insert(2)])
    database.execute_batch([insert(3)])
    assert [row[0] for row in stored(database)] == [3]


def test_a_value_that_cannot_be_sent_undoes_the_statements_before_it(database):
    with pytest.raises((TypeError, sa.exc.StatementError)):
        database.execute_batch([insert(1), insert(2, document={"not JSON": object()})])
    assert stored(database) == []


@pytest.mark.long
def test_a_turn_that_was_refused_while_it_waited_for_a_lock_is_not_stored_afterwards(full):
    chat = full.start().session()
    with psycopg.connect(full.base["database_url"]) as other:
        other.execute("SELECT 1 FROM sessions FOR UPDATE")
        assert chat.send("one").status_code == 503
    assert chat.say("two")["number"] == 1


def test_a_plan_that_was_made_for_an_empty_table_is_not_kept_once_it_has_grown(full, monkeypatch):
    def rows_read():
        count = Statement("SELECT pg_stat_get_xact_tuples_returned(CAST('things_pkey' AS regclass))").bind()
        [[before]], _, [[after]] = database.execute_batch([count, join.bind(rows='[{"wanted": 7}]'), count])
        return after - before

    full.start(database_pool_size=1)
    database, join = (
        full.service.stores.database,
        Statement("SELECT id FROM {given}, things WHERE id = wanted", {"wanted": "int"}),
    )
    full.sql("CREATE TABLE things (id int PRIMARY KEY) WITH (autovacuum_enabled = off)")
    rows_read()
    full.sql("INSERT INTO things SELECT generate_series(1, 100000)")
    monkeypatch.setattr("chatsvc.storage.sql.round_trip.PLAN_SECONDS", 0)
    assert rows_read() == 1
