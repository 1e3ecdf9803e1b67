"""Records the SQL that the service runs, by asking the database itself, so that no way of sending it is missed."""

import re
from contextlib import contextmanager

import sqlalchemy as sa

# A statement in the server's log. Its further lines start with a tab.
_LOGGED = re.compile(r"LOG:  (?:statement|execute \S+): (.*(?:\n\t.*)*)")


def start_without_background_work(stack, monkeypatch, **settings):
    """Jobs, polls and the renewal of leases would be recorded with a request's own statements."""
    monkeypatch.setattr("chatsvc.app.POLL_SECONDS", 600)
    api = stack.start(sessions={"lease_seconds": 600}, **settings)
    stack.service.jobs.close()
    return api


@contextmanager
def recorded_statements(stack):
    """Gives a list that holds the block's statements once the block has ended."""
    engine, statements = stack.service.stores.database.engine, []
    on_postgresql = engine.name == "postgresql"

    def start_recording(connection, _record):
        if on_postgresql:
            connection.execute("SET log_statement = 'all'")
        else:
            # Lines that start with `--` are FTS5's own work, which varies as it merges its segments.
            connection.set_trace_callback(lambda sql: sql.startswith("--") or statements.append(sql))

    _renew_pool(stack, engine)
    sa.event.listen(engine, "connect", start_recording)
    engine.connect().close()
    statements.clear()
    log_start = len(stack.postgresql.log) if on_postgresql else 0
    yield statements
    if on_postgresql:
        statements += _LOGGED.findall(stack.postgresql.log[log_start:])
    sa.event.remove(engine, "connect", start_recording)
    _renew_pool(stack, engine)


def _renew_pool(stack, engine):
    """A background task may be using a connection, which it then gives back to the old pool."""
    stack.cleanup.callback(engine.pool.dispose)
    engine.dispose()
