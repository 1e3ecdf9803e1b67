"""What PostgreSQL reads for a search, counted in rows and not in time."""

import pytest
import sqlalchemy as sa

TURNS = 3000


def rows_read(plan):
    """By the busiest node of a plan."""
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([own + plan.get("Rows Removed by Join Filter", 0), *map(rows_read, plan.get("Plans", ()))])


@pytest.mark.slow
def test_a_search_for_a_rare_term_does_not_read_every_turn(full):
    def record(_connection, _cursor, statement, parameters, *_):
        if "search_index" in statement:
            searches.append((statement, parameters))

    api, searches = full.start(), []
    chat = api.session().add(("Hello", "Hi"), ("Where is SO-2026-0042?", "On its way."))
    copies = f"FROM generate_series(3, {TURNS}) AS n"
    full.sql(
        f"""INSERT INTO turns (session_key, number, user_id, profile, status, created_at, message, reply)
        SELECT session_key, n, user_id, profile, status, created_at, message, reply {copies}, turns WHERE number = 1;
        INSERT INTO search_index SELECT rowid + n - 1, terms {copies}, search_index WHERE rowid & 1 = 1;
        ANALYZE"""
    )
    engine = full.service.stores.database.engine
    sa.event.listen(engine, "before_cursor_execute", record)
    found = api.admin.all("admin/turns", q="SO-2026-0042")
    sa.event.remove(engine, "before_cursor_execute", record)
    assert ([(it["session_id"], it["number"]) for it in found], len(searches)) == ([(chat.id, 2)], 2)
    with engine.connect() as connection:
        connection.exec_driver_sql("SET enable_seqscan = off")  # a table this small is cheap to read whole
        plans = [
            connection.exec_driver_sql(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", it).scalar() for sql, it in searches
        ]
    assert max(rows_read(plan["Plan"]) for [plan] in plans) < TURNS / 10
