"""The queue of background jobs. It is in SQL, so a crash loses no job and any worker can take one up."""

from collections.abc import Collection
from contextlib import suppress

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.jobs import Job
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import digest
from chatsvc.storage.sql.database import Conflict, Database
from chatsvc.storage.sql.schema import DatabaseClock, jobs
from chatsvc.storage.sql.statements import BoundStatement, Statement, given_rows

_ENQUEUE = Statement(
    """INSERT INTO jobs (session_key, kind, owner, run_at)
    SELECT key, :kind, :owner, :run_at FROM sessions WHERE key = :session
    ON CONFLICT (session_key, kind) DO UPDATE SET requests = jobs.requests + 1,
        run_at = CASE WHEN jobs.failures <= 1 AND excluded.run_at < jobs.run_at
            THEN excluded.run_at ELSE jobs.run_at END"""
)
_OURS = "session_key = :session AND kind = :kind AND worker = :worker"
_LEASE = Statement(
    """UPDATE jobs SET worker = :worker, lease_until = {clock} + :seconds
    WHERE session_key = :session AND kind = :kind AND worker IS NULL AND run_at <= :now
    RETURNING owner, requests, failures"""
)
_RENEW = Statement(f"UPDATE jobs SET lease_until = {{clock}} + :seconds WHERE {_OURS}")
_IS_WANTED = Statement(f"SELECT 1 FROM jobs JOIN sessions ON key = session_key WHERE {_OURS} AND deleted_at IS NULL")
_REMOVE = Statement(f"DELETE FROM jobs WHERE {_OURS} AND requests = :requests")
# A job that was asked for again while it ran has new work, so it does not wait unless it has failed.
_FREE = Statement(
    f"""UPDATE jobs SET worker = NULL, lease_until = NULL, failures = :failures,
        run_at = CASE WHEN requests > :requests AND :failures = 0 THEN :now ELSE :at END
    WHERE {_OURS}"""
)
# A locked job is skipped, because the worker that is taking it waits for this transaction.
_SEND_TO_BACK = Statement(
    """UPDATE jobs SET run_at = :now WHERE kind = :kind AND session_key IN (
        SELECT session_key FROM jobs WHERE owner = :owner AND kind = :kind AND worker IS NULL AND run_at < :now
        {lock_rows} {skip_locked})"""
)
# Sending a long backlog to the back rewrites all of it, so that is done only now and then.
LONG_BACKLOG, ROTATION_SECONDS = 200, 10
_HAS_LONG_BACKLOG = Statement(f"SELECT 1 FROM jobs WHERE owner = :owner AND kind = :kind LIMIT 1 OFFSET {LONG_BACKLOG}")

CANDIDATES = 8
_DUE = """SELECT session_key, kind, sessions.id, owner FROM jobs JOIN sessions ON key = session_key
    WHERE worker IS NULL AND run_at <= :now AND kind IN (SELECT wanted_kind FROM {given}) %s AND NOT EXISTS (
        SELECT 1 FROM jobs AS running WHERE running.owner = jobs.owner AND running.kind = jobs.kind
            AND running.worker IS NOT NULL)
    ORDER BY run_at LIMIT %d"""
_WANTED = {"wanted_kind": "text", "wanted_session": "bigint"}
_ANY_DUE = Statement(_DUE % ("", CANDIDATES), _WANTED)
_DUE_OF_SESSIONS = Statement(_DUE % ("AND session_key IN (SELECT wanted_session FROM {given})", CANDIDATES), _WANTED)
_is_abandoned = jobs.c.worker.is_not(None) & (jobs.c.lease_until < DatabaseClock())


class JobStore:
    """One worker's view of the queue.

    Each user has at most one running job of a kind, and after every step their jobs go to the back of the queue. So no
    user's backlog can hold up another's job for longer than a step, or ten seconds if it is long.
    """

    def __init__(self, database: Database, clock: Clock, worker_id: str, lease_seconds: float) -> None:
        self._database = database
        self._clock = clock
        self._worker_id = worker_id
        self.lease_seconds = lease_seconds
        self._rotated_at: dict[tuple[str, str], float] = {}  # by the owner and kind of a long backlog

    def enqueue(self, session: Session, kind: str, after_seconds: float = 0) -> BoundStatement:
        """The statement that asks for a job, to be run in the transaction that makes the job necessary.

        It does not shorten the wait of a job that has failed more than once.
        """
        return self.enqueue_by_key(session.key, session.user, kind, after_seconds)

    def enqueue_by_key(self, session_key: int, user: str, kind: str, after_seconds: float = 0) -> BoundStatement:
        """The same as `enqueue`, for a session that has not been read."""
        run_at = self._clock().timestamp() + after_seconds
        return _ENQUEUE.bind(session=session_key, kind=kind, owner=digest(user), run_at=run_at)

    def take(self, kinds: Collection[str], session_keys: Collection[int] | None = None) -> tuple[Job, bool] | None:
        """Lease the job that has been due for longest, if there is one, and say whether others are due too.

        With `session_keys`, only their jobs count.
        """
        now = self._clock().timestamp()
        wanted = given_rows(
            {"wanted_kind": kind, "wanted_session": key} for kind in kinds for key in session_keys or [0]
        )
        candidates = self._database.fetch(
            (_ANY_DUE if session_keys is None else _DUE_OF_SESSIONS).bind(now=now, rows=wanted)
        )
        for key, kind, session_id, _ in candidates:
            lease = _LEASE.bind(session=key, kind=kind, worker=self._worker_id, seconds=self.lease_seconds, now=now)
            # Another worker may have taken this job in the meantime, or another job of the same user.
            with suppress(Conflict):
                if rows := self._database.execute_batch([lease])[0]:
                    return Job(key, session_id, kind, *rows[0]), len({(it.kind, it.owner) for it in candidates}) > 1
        return None

    def is_wanted(self, job: Job) -> bool:
        """Whether the job is still ours, and its session has not been deleted."""
        return bool(self._database.fetch(_IS_WANTED.bind(**self._ours(job))))

    def renew(self, job: Job) -> bool:
        """Extend the job's lease. Returns whether it `is_wanted`."""
        ours = self._ours(job)
        statements = [_RENEW.bind(**ours, seconds=self.lease_seconds), _IS_WANTED.bind(**ours)]
        return bool(self._database.execute_batch(statements)[-1])

    def release(self, job: Job, again_after: float | None, failures: int = 0) -> None:
        """End a step. With no `again_after`, the job is removed, unless it was asked for again while it ran."""
        now, ours, backlog = self._clock().timestamp(), self._ours(job), (job.owner, job.kind)
        self._rotated_at = {key: at for key, at in tuple(self._rotated_at.items()) if now - at < ROTATION_SECONDS}
        statements = [_REMOVE.bind(**ours, requests=job.requests)] if again_after is None else []
        statements.append(
            _FREE.bind(**ours, failures=failures, requests=job.requests, now=now, at=now + (again_after or 0))
        )
        if is_rotated := backlog not in self._rotated_at:
            statements.append(_SEND_TO_BACK.bind(owner=job.owner, kind=job.kind, now=now))
            statements.append(_HAS_LONG_BACKLOG.bind(owner=job.owner, kind=job.kind))
        if self._database.execute_batch(statements)[-1] and is_rotated:
            self._rotated_at[backlog] = now

    def free_abandoned(self) -> None:
        """Make the jobs of workers that have died available again. It counts as a failure: the job may be why."""
        with self._database.read() as connection:
            if not connection.scalar(sa.select(sa.exists().where(_is_abandoned))):
                return
        with self._database.write() as connection:
            freed = sa.update(jobs).where(_is_abandoned)
            connection.execute(freed.values(worker=None, lease_until=None, failures=jobs.c.failures + 1))

    def _ours(self, job: Job) -> dict[str, object]:
        return {"session": job.session_key, "kind": job.kind, "worker": self._worker_id}
