"""Builds the object graph from settings, once."""

from datetime import UTC, datetime

from chatsvc.archive.archive import Archive
from chatsvc.archive.retention import Retention
from chatsvc.auth.guests import Guests
from chatsvc.auth.tokens import Tokens
from chatsvc.chat.admission import Admission
from chatsvc.chat.background import Repeating
from chatsvc.chat.claims import Claims
from chatsvc.chat.finishing import Finisher
from chatsvc.chat.limits import Limits
from chatsvc.chat.memory import Memory
from chatsvc.chat.pipeline import Pipeline
from chatsvc.chat.precedence import Precedence
from chatsvc.chat.profiles import Profiles
from chatsvc.chat.sessions import Sessions
from chatsvc.chat.summaries import Summariser
from chatsvc.chat.turns import Turns
from chatsvc.chat.worker import Worker
from chatsvc.models.catalog import load_models
from chatsvc.settings import Settings
from chatsvc.storage.sessions import Clock
from chatsvc.storage.stores import Stores

UPKEEP_SECONDS = 5


def utc_now() -> datetime:
    return datetime.now(UTC)


class Service:
    """All of chatsvc but its protocols. Migrate its database before use, and close it when done."""

    def __init__(self, settings: Settings, clock: Clock = utc_now) -> None:
        self.settings = settings
        self.models = load_models(settings)
        self.profiles = Profiles(settings, self.models)
        self.tokens = Tokens(settings)
        self.stores = stores = Stores(settings, clock)
        self.guests = Guests(settings.guests, self.tokens, stores)

        limits = Limits(settings)
        memory = Memory(stores, settings.timezone)
        precedence = {key: Precedence(model) for key, model in self.models.items()}
        admission = Admission(settings, self.profiles, memory, clock)
        self.worker = worker = Worker(stores, settings.limits.running_turns)
        claims = Claims(stores, worker, limits)
        self.summariser = Summariser(stores, memory, limits, precedence)
        finisher = Finisher(stores, memory, limits, self.summariser)

        self.sessions = Sessions(stores, self.profiles, admission, worker, settings.sessions.keep_deleted)
        self.turns = Turns(stores, worker, admission, claims, memory)
        self.pipeline = Pipeline(stores, worker, self.sessions, admission, claims, memory, finisher, precedence)
        self.archive = Archive(stores, settings)
        retention = Retention(stores, settings.sessions.delete_after_days)
        self._upkeep = [
            Repeating(UPKEEP_SECONDS, stores.redis.expire_keys),
            Repeating(retention.pause_seconds, retention.sweep),
        ]

    def close(self) -> None:
        """Interrupts any turn that still runs; `worker.drain` is the way to let them finish first."""
        self.worker.drain(0)
        self.summariser.close()
        self.worker.close()
        for loop in self._upkeep:
            loop.close()
        for model in self.models.values():
            model.backend.close()
        self.stores.close()
