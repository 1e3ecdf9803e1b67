"""Builds every store over one database and one Redis."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from chatsvc.concurrency import cooperatively
from chatsvc.domain.clock import Clock
from chatsvc.domain.sessions import Erased, Session
from chatsvc.domain.spending import Spending
from chatsvc.settings import Settings
from chatsvc.storage.api_keys import ApiKeyStore
from chatsvc.storage.approvals import ApprovalStore
from chatsvc.storage.archive.queries import ArchiveQueries
from chatsvc.storage.budgets import Budgets
from chatsvc.storage.cases import CaseStore
from chatsvc.storage.changes import ChangeStore
from chatsvc.storage.chunks import ChunkStore
from chatsvc.storage.files import FileStore
from chatsvc.storage.handover import HandoverStore
from chatsvc.storage.history import HistoryStore
from chatsvc.storage.indexing import Indexer
from chatsvc.storage.jobs import JobStore
from chatsvc.storage.knowledge import ArticleStore
from chatsvc.storage.ledger import Ledger
from chatsvc.storage.memories import MemoryStore
from chatsvc.storage.notes import NoteStore
from chatsvc.storage.outbox import Outbox
from chatsvc.storage.quotas import QuotaStore
from chatsvc.storage.quotes import QuoteStore
from chatsvc.storage.readiness import ReadinessCheck
from chatsvc.storage.recall import RecallStore
from chatsvc.storage.recent_requests import RecentRequestStore
from chatsvc.storage.redis.client import RedisClient
from chatsvc.storage.redis.hot_copies import HotCopyStore
from chatsvc.storage.redis.relay import Relay
from chatsvc.storage.replays import ReplayStore
from chatsvc.storage.rewriting import ErasureStore
from chatsvc.storage.sessions import LOCK_SESSION, SessionStore
from chatsvc.storage.sql.database import Database
from chatsvc.storage.transcripts import TranscriptStore
from chatsvc.storage.turns.branches import BranchStore
from chatsvc.storage.turns.leases import LeaseStore
from chatsvc.storage.turns.match_candidates import MatchCandidateStore
from chatsvc.storage.turns.reads import TurnStore
from chatsvc.storage.turns.writes import TurnWriter
from chatsvc.storage.vectors import VectorStore

ERASE_BATCH = 100


class Stores:
    """All the stores of one process."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.clock = clock
        self.database = Database(settings)
        self.readiness = ReadinessCheck(self.database)
        self.redis = RedisClient(settings)
        self.quotas = QuotaStore(self.database, settings, clock)
        self.sessions = SessionStore(self.database, settings, clock)
        worker_id, lease_seconds = secrets.token_hex(8), settings.sessions.lease_seconds
        self.jobs = JobStore(self.database, clock, worker_id, lease_seconds)
        self.outbox = Outbox(self.database, self.jobs, settings, clock)
        self.budgets = Budgets(self.database, self.outbox, settings, clock)
        self.ledger = Ledger(self.database, self.budgets, settings.timezone, clock)
        self.turns = TurnStore(self.database, self.outbox)
        self.changes = ChangeStore(self.database)
        self.leases = LeaseStore(self.database, worker_id, lease_seconds)
        self.turn_writes = TurnWriter(
            self.database,
            self.sessions,
            self.turns,
            self.leases,
            self.quotas,
            self.ledger,
            self.jobs,
            self.outbox,
            clock,
            settings.limits.queued_turns,
            timedelta(hours=settings.handover.approval_hours),
        )
        self.approvals = ApprovalStore(self.turn_writes)
        self.handovers = HandoverStore(self.turn_writes, timedelta(seconds=settings.handover.wait_seconds))
        self.notes = NoteStore(self.database, clock)
        self.files = FileStore(self.database, self.quotas, settings, clock)
        self.quotes = QuoteStore(self.database)
        self.history = HistoryStore(self.database, self.files, self.quotes)
        self.branches = BranchStore(self.database, clock)
        self.recall = RecallStore(self.database, settings.profile_name)
        self.vectors = VectorStore(self.database, self.jobs, settings)
        self.memories = MemoryStore(self.database, self.quotas, clock)
        self.articles = ArticleStore(self.database, clock)
        self.chunks = ChunkStore(self.database)
        self.indexer = Indexer(self.database)
        self.transcripts = TranscriptStore(self.database, self.sessions, self.jobs, self.vectors, clock)
        self.erasure = ErasureStore(self.database, self.sessions)
        self.match_candidates = MatchCandidateStore(self.database, self.sessions)
        self.recent_requests = RecentRequestStore(self.database, clock)
        self.api_keys = ApiKeyStore(self.database, clock)
        self.archive = ArchiveQueries(self.database, self.sessions, self.turns, settings.timezone)
        self.replays = ReplayStore(self.database, self.archive, clock)
        self.cases = CaseStore(self.database)
        self.hot_copies = HotCopyStore(self.redis, settings.sessions.hot_ttl_seconds)
        self.relay = Relay(self.redis)

    def erase(self, session: Session, idle_since: datetime | None = None) -> Erased:
        """Remove a session and any copies of its deleted items from SQL and Redis, and stop its running turn.

        With `idle_since`, a session that has been used after that time is left alone.
        """
        running = self.turns.running(session) if session.running_turn else None
        if not self.transcripts.hide(session, idle_since):
            return Erased()
        # The session goes last, so that an erasure which is cut short and taken up again still finds its copies.
        erased = sum(map(self.transcripts.erase, [*self.erasure.copies_of(session), session]), Erased())
        if running:
            self.relay.request_renewal(running)
        return replace(erased, hot_keys=self.hot_copies.delete(session.id))

    def charge(self, user: str, session_key: int | None, spent: Sequence[Spending]) -> None:
        """Count tokens that no stored turn has used, towards the user's quota and in the ledger."""
        if statements := self.ledger.statements(user, session_key, spent):
            quota = self.quotas.daily_tokens(user)
            for_quota = [quota.charge(sum(it.usage.total for it in spent))] if quota else []
            lock = [LOCK_SESSION.bind(session=session_key)] if session_key else []
            self.database.execute_batch([*lock, *for_quota, *statements])

    def erase_user(self, user: str) -> Erased:
        """Erase all of a user's sessions, files and saved memories, and take their name out of the ledger."""
        erased = Erased()
        while batch := self.archive.sessions_of(user, ERASE_BATCH):
            erased = sum(map(self.erase, cooperatively(batch)), erased)
        self.ledger.move(user)
        self.outbox.erase_announcements(user)
        return erased + self.erase_outside_sessions(user)

    def erase_outside_sessions(self, user: str) -> Erased:
        """Erase a user's saved memories, and the files that no session uses."""
        return Erased(files=self.files.delete_unused_of(user), memories=self.memories.delete(user))

    def soft_delete(self, session: Session) -> None:
        """Hide a session from its user, and cancel its turns. Admins can still read it."""
        self.turn_writes.make_idle(session, keep=())
        with self.turn_writes.transaction() as transaction:
            self.sessions.soft_delete(transaction.connection, session)
            for queued in self.turns.queued(session, transaction.connection):
                self.turn_writes.cancel(session, queued, transaction)
        self.hot_copies.delete(session.id)

    def close(self) -> None:
        """Close the connections to the database and Redis."""
        self.database.close()
        self.redis.close()
