"""The queue of background jobs. It is in SQL, so a crash loses no job and any worker can take one up."""

from collections.abc import Collection
from contextlib import suppress

import sqlalchemy as sa

from chatsvc.domain.clock import Clock
from chatsvc.domain.jobs import Job
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import digest
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import DatabaseClock, jobs, sessions
from chatsvc.storage.sql.statements import BoundStatement, Statement

_ENQUEUE = Statement(
    """INSERT INTO jobs (session_key, kind, owner, run_at)
    SELECT key, :kind, :owner, :run_at FROM sessions WHERE key = :session
    ON CONFLICT (session_key, kind) DO UPDATE SET requests = jobs.requests + 1,
        run_at = CASE WHEN jobs.failures <= 1 AND excluded.run_at < jobs.run_at
            THEN excluded.run_at ELSE jobs.run_at END"""
)
_running = jobs.alias("running")
_owner_is_busy = sa.exists().where(
    _running.c.owner == jobs.c.owner, _running.c.kind == jobs.c.kind, _running.c.worker.is_not(None)
)
_is_abandoned = jobs.c.worker.is_not(None) & (jobs.c.lease_until < DatabaseClock())
CANDIDATES = 8


class JobStore:
    """One worker's view of the queue.

    Each user has at most one running job of a kind, and after every step their jobs go to the back of the queue. So no
    user's backlog can hold up another's job for longer than a step.
    """

    def __init__(self, database: Database, clock: Clock, worker_id: str, lease_seconds: float) -> None:
        self._database = database
        self._clock = clock
        self._worker_id = worker_id
        self.lease_seconds = lease_seconds

    def enqueue(self, session: Session, kind: str, after_seconds: float = 0) -> BoundStatement:
        """The statement that asks for a job, to be run in the transaction that makes the job necessary.

        It does not shorten the wait of a job that has failed more than once.
        """
        run_at = self._clock().timestamp() + after_seconds
        return _ENQUEUE.bind(session=session.key, kind=kind, owner=digest(session.user), run_at=run_at)

    def take(self, kinds: Collection[str], session_keys: Collection[int] | None = None) -> Job | None:
        """Lease the job that has been due for longest, if there is one; with `session_keys`, only one of theirs."""
        is_due = jobs.c.worker.is_(None) & (jobs.c.run_at <= self._clock().timestamp())
        due = sa.select(jobs.c.session_key, jobs.c.kind, sessions.c.id).join_from(jobs, sessions)
        due = due.where(is_due, jobs.c.kind.in_(kinds), ~_owner_is_busy)
        if session_keys is not None:
            due = due.where(jobs.c.session_key.in_(session_keys))
        with self._database.read() as connection:
            candidates = connection.execute(due.order_by(jobs.c.run_at).limit(CANDIDATES)).all()
        for key, kind, session_id in candidates:
            lease = sa.update(jobs).filter_by(session_key=key, kind=kind).where(is_due)
            lease = lease.values(worker=self._worker_id, lease_until=DatabaseClock() + self.lease_seconds)
            # Another worker may have taken this job in the meantime, or another job of the same user.
            with suppress(sa.exc.IntegrityError), self._database.write() as connection:
                if row := connection.execute(lease.returning(*jobs.c["owner", "requests", "failures"])).first():
                    return Job(key, session_id, kind, row.owner, row.requests, row.failures)
        return None

    def is_wanted(self, job: Job) -> bool:
        """Whether the job is still ours, and its session has not been deleted."""
        alive = sa.select(jobs.c.kind).join_from(jobs, sessions).where(self._ours(job), sessions.c.deleted_at.is_(None))
        with self._database.read() as connection:
            return connection.scalar(alive) is not None

    def renew(self, job: Job) -> bool:
        """Extend the job's lease. Returns whether it `is_wanted`."""
        renewal = sa.update(jobs).where(self._ours(job)).values(lease_until=DatabaseClock() + self.lease_seconds)
        with self._database.write() as connection:
            connection.execute(renewal)
        return self.is_wanted(job)

    def release(self, job: Job, again_after: float | None, failures: int = 0) -> None:
        """End a step. With no `again_after`, the job is removed, unless it was asked for again while it ran."""
        now = self._clock().timestamp()
        # A locked job is skipped, because the worker that is taking it waits for this transaction.
        due = sa.select(jobs.c.session_key).filter_by(owner=job.owner, kind=job.kind, worker=None)
        due = due.where(jobs.c.run_at < now).with_for_update(skip_locked=True).correlate(None)
        waiting = sa.update(jobs).filter_by(kind=job.kind).where(jobs.c.session_key.in_(due))
        freed = sa.update(jobs).where(self._ours(job))
        with self._database.write() as connection:
            if again_after is None:
                connection.execute(sa.delete(jobs).where(self._ours(job), jobs.c.requests == job.requests))
            connection.execute(
                freed.values(worker=None, lease_until=None, failures=failures, run_at=now + (again_after or 0))
            )
            connection.execute(waiting.values(run_at=now))

    def free_abandoned(self) -> None:
        """Make the jobs of workers that have died available again. It counts as a failure: the job may be why."""
        with self._database.read() as connection:
            if not connection.scalar(sa.select(sa.exists().where(_is_abandoned))):
                return
        with self._database.write() as connection:
            freed = sa.update(jobs).where(_is_abandoned)
            connection.execute(freed.values(worker=None, lease_until=None, failures=jobs.c.failures + 1))

    def _ours(self, job: Job) -> sa.ColumnElement[bool]:
        return (jobs.c.session_key == job.session_key) & (jobs.c.kind == job.kind) & (jobs.c.worker == self._worker_id)
