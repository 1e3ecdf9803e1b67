"""Every store, over one database and one Redis."""

import secrets
from dataclasses import replace
from datetime import datetime

from chatsvc.domain import Erased, Session
from chatsvc.settings import Settings
from chatsvc.storage.database import Database
from chatsvc.storage.finder import Finder
from chatsvc.storage.history import HistoryStore
from chatsvc.storage.hot import HotTier, Relay
from chatsvc.storage.leases import LeaseStore
from chatsvc.storage.redis_link import RedisLink
from chatsvc.storage.sessions import Clock, SessionStore
from chatsvc.storage.transcripts import TranscriptStore
from chatsvc.storage.turns import TurnStore


class Stores:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.clock = clock
        self.database = Database(settings)
        self.redis = RedisLink(settings)
        self.sessions = SessionStore(self.database, settings, clock)
        self.turns = TurnStore(self.database, clock)
        self.leases = LeaseStore(self.database, secrets.token_hex(8), settings.sessions.lease_seconds)
        self.history = HistoryStore(self.database)
        self.transcripts = TranscriptStore(self.database, self.sessions, clock)
        self.finder = Finder(self.database, self.sessions, self.turns, settings.timezone)
        self.hot = HotTier(self.redis, settings.sessions.hot_ttl_seconds)
        self.relay = Relay(self.redis)

    def erase(self, session: Session, idle_since: datetime | None = None) -> Erased:
        """Removes a session from both tiers, and has its running turn stopped."""
        running = self.turns.running(session) if session.running_turn else None
        erased = self.transcripts.erase(session, idle_since)
        if running and running.worker:
            self.relay.nudge(running.worker)
        return replace(erased, hot_keys=self.hot.drop(session.id)) if erased.sessions else erased

    def close(self) -> None:
        self.database.close()
        self.redis.close()
