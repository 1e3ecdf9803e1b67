"""What users do with their sessions, apart from taking turns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from chatsvc.chat.admission import Admission
from chatsvc.chat.profiles import Profile, Profiles
from chatsvc.chat.worker import Worker
from chatsvc.cooperation import cooperatively
from chatsvc.domain import Caller, Page, PastTurn, Scope, Session
from chatsvc.errors import InvalidRequest
from chatsvc.prompts.frame import Exchange
from chatsvc.storage.paging import PageRequest
from chatsvc.storage.stores import Stores
from chatsvc.storage.transcripts import CountedTurn

MOST_IMPORTED_TURNS = 1000


@dataclass(frozen=True)
class Sessions:
    stores: Stores
    profiles: Profiles
    admission: Admission
    worker: Worker
    keep_deleted: bool

    def create(
        self,
        caller: Caller,
        profile: str = "default",
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[PastTurn] = (),
    ) -> Session:
        chosen = self.profiles.choose(caller, profile)
        past = self._vetted(caller, chosen, history) if history else []
        return self.stores.transcripts.create(caller.user, chosen.name, title or None, metadata or {}, past)

    def get(self, caller: Caller, session_id: str) -> Session:
        return self.stores.sessions.owned(caller.user, session_id)

    def page(self, caller: Caller, text: str | None, limit: int, cursor: str | None) -> Page[Session]:
        return self.stores.sessions.of_user(caller.user, text, PageRequest(limit, cursor, descending=True))

    def update(self, caller: Caller, session_id: str, title: str | None, metadata: Mapping[str, Any] | None) -> Session:
        """None leaves a field as it is."""
        session = self.get(caller, session_id)
        if changes := {name: value for name, value in (("title", title), ("metadata", metadata)) if value is not None}:
            self.stores.sessions.update(session, **changes)
        return self.get(caller, session_id)

    def close(self, caller: Caller, session_id: str) -> Session:
        self.stores.sessions.update(self.get(caller, session_id), closed_at=self.stores.clock())
        self.stores.hot.drop(session_id)
        return self.get(caller, session_id)

    def delete(self, caller: Caller, session_id: str) -> None:
        session = self.get(caller, session_id)
        if not self.keep_deleted:
            self.stores.erase(session)
            return
        self.stores.sessions.hide(session)
        self.stores.hot.drop(session_id)
        if running := self.stores.turns.running(session):
            self.worker.nudge(running)

    def fork(self, caller: Caller, session_id: str, through: int | None) -> Session:
        source = self.get(caller, session_id)
        if through is not None and through > source.turn_count:
            raise InvalidRequest(f"through: this session has only {source.turn_count} turns.")
        fork = self.stores.transcripts.fork(source, source.turn_count if through is None else through)
        return self.get(caller, fork.id)

    def import_turns(self, caller: Caller, session_id: str, history: Sequence[PastTurn]) -> Session:
        caller.require(Scope.DEVELOPER, "Supplying history")
        return self.append(caller, self.get(caller, session_id), history)

    def append(self, caller: Caller, session: Session, history: Sequence[PastTurn]) -> Session:
        if past := self._vetted(caller, self.profiles.choose(caller, session.profile), history):
            self.stores.turns.running(session)  # frees the session if its turn has lost its worker
            return self.stores.transcripts.append(session, past)
        return session

    def _vetted(self, caller: Caller, profile: Profile, history: Sequence[PastTurn]) -> list[CountedTurn]:
        caller.require(Scope.DEVELOPER, "Supplying history")
        if len(history) > MOST_IMPORTED_TURNS:
            raise InvalidRequest(f"turns: there are {len(history)}; the limit is {MOST_IMPORTED_TURNS} at a time.")
        for index, turn in enumerate(history):
            self.admission.require_size(f"turns.{index}.message", turn.message)
            self.admission.require_size(f"turns.{index}.reply", turn.reply)
            if not turn.message.strip():
                raise InvalidRequest(f"turns.{index}.message: it is empty.")
        return [
            CountedTurn(turn, profile.counted(Exchange(0, turn.message, turn.reply)).tokens, profile.counter_name)
            for turn in cooperatively(history)
        ]
