"""The store for saved cases."""

import sqlalchemy as sa

from chatsvc.domain.replay import Case, Expectations
from chatsvc.domain.sessions import Session
from chatsvc.storage.sessions import require_locked
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import cases, sessions

_IN_USE = cases.join(sessions, (sessions.c.key == cases.c.session_key) & sessions.c.deleted_at.is_(None))


class CaseStore:
    """A suite exists for as long as it has a case. Those of sessions that their users have deleted do not count."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def suites(self) -> dict[str, int]:
        """How many cases each suite has."""
        query = sa.select(cases.c.suite, sa.func.count()).select_from(_IN_USE).group_by(cases.c.suite)
        with self._database.read() as connection:
            return {row[0]: row[1] for row in connection.execute(query.order_by(cases.c.suite))}

    def of_suite(self, suite: str) -> list[Case]:
        """In the order of their sessions and turns."""
        query = sa.select(sessions.c.id, *cases.c["number", "expectations"]).select_from(_IN_USE)
        with self._database.read() as connection:
            rows = connection.execute(query.where(cases.c.suite == suite).order_by(*cases.primary_key))
            return [Case(row.id, row.number, Expectations.model_validate(row.expectations)) for row in rows]

    def put(self, suite: str, session: Session, number: int, expectations: Expectations | None) -> None:
        """Add or replace a case, or with no `expectations`, remove it."""
        its = {"suite": suite, "session_key": session.key, "number": number}
        with self._database.write() as connection:
            require_locked(connection, session)
            connection.execute(sa.delete(cases).filter_by(**its))
            if expectations:
                connection.execute(sa.insert(cases).values(**its, expectations=expectations.model_dump()))
