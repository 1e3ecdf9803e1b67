"""Operations on a user's own sessions. `chatsvc.turns` has those that involve a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from chatsvc.concurrency import cooperatively
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import require_length
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.limiter import CostlyRequestLimiter
from chatsvc.profiles import Profile, Profiles
from chatsvc.prompts.inputs import HistoryTurn
from chatsvc.settings import Settings
from chatsvc.storage.stores import Stores
from chatsvc.storage.transcripts import CountedTurn

MAX_IMPORTED_TURNS = 1000


class SessionService:
    """Every method acts for a caller, and raises NotFound for a session that is not theirs."""

    def __init__(
        self,
        stores: Stores,
        settings: Settings,
        profiles: Profiles,
        limiter: CostlyRequestLimiter,
        stop_turn: Callable[[Turn], None],
    ) -> None:
        self._stores = stores
        self._settings = settings
        self._profiles = profiles
        self._limiter = limiter
        self._stop_turn = stop_turn

    def create(
        self,
        caller: Caller,
        profile: str = "default",
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[PastTurn] = (),
    ) -> Session:
        """Create a session. Starting it with `history` needs the `developer` scope."""
        chosen = self._profiles.choose(caller, profile)
        with self._limiter.slot(caller.user) if history else nullcontext():
            past = self._check_and_count(caller, chosen, history) if history else []
            return self._stores.transcripts.create(caller.user, chosen.name, title or None, metadata or {}, past)

    def get(self, caller: Caller, session_id: str) -> Session:
        """Read a session."""
        return self._stores.sessions.get_owned(caller.user, session_id)

    def page(self, caller: Caller, text: str | None, profile: str | None, request: PageRequest) -> Page[Session]:
        """A page of the caller's sessions by last activity; with `text` or `profile`, only those that match."""
        with self._limiter.slot(caller.user) if text else nullcontext():
            return self._stores.sessions.list_for_user(caller.user, text, profile, request)

    def update(self, caller: Caller, session_id: str, title: str | None, metadata: Mapping[str, Any] | None) -> Session:
        """Replace the title, the metadata or both. None leaves a field as it is."""
        session = self.get(caller, session_id)
        if changes := {name: value for name, value in (("title", title), ("metadata", metadata)) if value is not None}:
            self._stores.sessions.update(session, **changes)
        return self.get(caller, session_id)

    def close(self, caller: Caller, session_id: str) -> Session:
        """Archive a session until its next message."""
        self._stores.sessions.update(self.get(caller, session_id), closed_at=self._stores.clock())
        self._stores.hot_copies.delete(session_id)
        return self.get(caller, session_id)

    def delete(self, caller: Caller, session_id: str) -> None:
        """Stop the session's running turn and erase the session; with `keep_deleted`, only hide it from its user."""
        session = self.get(caller, session_id)
        if not self._settings.sessions.keep_deleted:
            self._stores.erase(session)
            return
        self._stores.end_waiting_turn(session)
        self._stores.sessions.soft_delete(session)
        self._stores.hot_copies.delete(session_id)
        if running := self._stores.turns.running(session):
            self._stop_turn(running)

    def fork(self, caller: Caller, session_id: str, through: int | None) -> Session:
        """Copy the conversation into a new session, as it stands or as it stood after turn number `through`."""
        source = self.get(caller, session_id)
        if through is not None and through > source.turn_count:
            raise InvalidRequest(f"through: this session has only {source.turn_count} turns.")
        ended = source.running_turn - 1 if source.running_turn else source.turn_count
        with self._limiter.slot(caller.user):
            tree = self._stores.branches.tree(source)
            branch = tree.current if through is None else tree.path_to(through)
            fork = self._stores.transcripts.fork(source, [number for number in branch if number <= ended])
        return self.get(caller, fork.id)

    def import_turns(self, caller: Caller, session_id: str, history: Sequence[PastTurn]) -> Session:
        """Add turns that took place elsewhere to the session with this ID. It needs the `developer` scope."""
        caller.require(Scope.DEVELOPER, "Supplying history")
        return self.append(caller, self.get(caller, session_id), history)

    def append(
        self, caller: Caller, session: Session, history: Sequence[PastTurn], *, if_unchanged: bool = False
    ) -> Session:
        """Like `import_turns`. With `if_unchanged`, it raises Conflict if the session has grown since it was read."""
        with self._limiter.slot(caller.user):
            if past := self._check_and_count(caller, self._profiles.choose(caller, session.profile), history):
                self._stores.end_waiting_turn(session)
                return self._stores.transcripts.append(session, past, if_unchanged=if_unchanged)
        return session

    def _check_and_count(self, caller: Caller, profile: Profile, history: Sequence[PastTurn]) -> list[CountedTurn]:
        caller.require(Scope.DEVELOPER, "Supplying history")
        if len(history) > MAX_IMPORTED_TURNS:
            raise InvalidRequest(f"turns: there are {len(history)}; the limit is {MAX_IMPORTED_TURNS} at a time.")
        for index, turn in enumerate(history):
            require_length(f"turns.{index}.message", turn.message, self._settings.limits.message_chars)
            require_length(f"turns.{index}.reply", turn.reply, self._settings.limits.message_chars)
            if not turn.message.strip():
                raise InvalidRequest(f"turns.{index}.message: it is empty.")
        return [
            CountedTurn(turn, profile.count_tokens(HistoryTurn(0, turn.message, turn.reply)), profile.counter_name)
            for turn in cooperatively(history)
        ]
