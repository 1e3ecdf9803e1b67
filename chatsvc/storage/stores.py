"""Builds every store over one database and one Redis."""

import secrets
from dataclasses import replace
from datetime import datetime

from chatsvc.domain.clock import Clock
from chatsvc.domain.sessions import Erased, Session
from chatsvc.domain.turns import MAX_TURN_NUMBER
from chatsvc.settings import Settings
from chatsvc.storage.api_keys import ApiKeyStore
from chatsvc.storage.archive.queries import ArchiveQueries
from chatsvc.storage.branches import BranchStore
from chatsvc.storage.files import FileStore
from chatsvc.storage.history import HistoryStore
from chatsvc.storage.indexing import Indexer
from chatsvc.storage.jobs import JobStore
from chatsvc.storage.leases import LeaseStore
from chatsvc.storage.lookalikes import LookalikeStore
from chatsvc.storage.memories import MemoryStore
from chatsvc.storage.new_turns import NewTurnStore
from chatsvc.storage.pending import PendingTurnStore
from chatsvc.storage.quotas import QuotaStore
from chatsvc.storage.readiness import ReadinessCheck
from chatsvc.storage.recall import RecallStore
from chatsvc.storage.redis.client import RedisClient
from chatsvc.storage.redis.hot_copies import HotCopyStore
from chatsvc.storage.redis.relay import Relay
from chatsvc.storage.rewriting import ErasureStore
from chatsvc.storage.sessions import SessionStore
from chatsvc.storage.sql.database import Database
from chatsvc.storage.transcripts import TranscriptStore
from chatsvc.storage.turns import TurnStore
from chatsvc.storage.vectors import VectorStore


class Stores:
    """All the stores of one process."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.clock = clock
        self.database = Database(settings)
        self.readiness = ReadinessCheck(self.database)
        self.redis = RedisClient(settings)
        self.quotas = QuotaStore(self.database, settings, clock)
        self.sessions = SessionStore(self.database, settings, clock)
        self.turns = TurnStore(self.database, clock)
        worker_id, lease_seconds = secrets.token_hex(8), settings.sessions.lease_seconds
        self.jobs = JobStore(self.database, clock, worker_id, lease_seconds)
        self.leases = LeaseStore(self.database, self.quotas, self.jobs, worker_id, lease_seconds, clock)
        self.new_turns = NewTurnStore(self.database, self.quotas, self.leases, settings.limits.queued_turns)
        self.pending = PendingTurnStore(self.database, self.sessions, self.leases, self.quotas, clock)
        self.files = FileStore(self.database, self.quotas, settings, clock)
        self.history = HistoryStore(self.database, self.files)
        self.branches = BranchStore(self.database, clock)
        self.recall = RecallStore(self.database)
        self.vectors = VectorStore(self.database, self.jobs, settings)
        self.memories = MemoryStore(self.database, self.quotas, clock)
        self.indexer = Indexer(self.database)
        self.transcripts = TranscriptStore(self.database, self.sessions, self.jobs, self.vectors, clock)
        self.erasure = ErasureStore(self.database)
        self.lookalikes = LookalikeStore(self.database, self.sessions)
        self.api_keys = ApiKeyStore(self.database, clock)
        self.archive = ArchiveQueries(self.database, self.sessions, self.turns, settings.timezone)
        self.hot_copies = HotCopyStore(self.redis, settings.sessions.hot_ttl_seconds)
        self.relay = Relay(self.redis)

    def erase(self, session: Session, idle_since: datetime | None = None) -> Erased:
        """Remove a session from SQL and Redis, and have its running turn stopped.

        With `idle_since`, a session that has been used after that time is left alone.
        """
        running = self.turns.running(session) if session.running_turn else None
        erased = self.transcripts.erase(session, idle_since)
        if running:
            self.relay.request_renewal(running)
        return replace(erased, hot_keys=self.hot_copies.delete(session.id)) if erased.sessions else erased

    def end_waiting_turn(self, session: Session, before: int = MAX_TURN_NUMBER) -> None:
        """Close the open calls of the session's waiting turn, if it has one below number `before`.

        A running turn whose worker has died is marked as interrupted on the way.
        """
        if (turn := self.turns.open(session)) and turn.status == "waiting" and turn.number < before:
            self.pending.cancel(session, turn)

    def close(self) -> None:
        """Close the connections to the database and Redis."""
        self.database.close()
        self.redis.close()
