"""Operations on a user's own sessions. `chatsvc.turns` has those that involve a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.paging import Page, PageRequest
from chatsvc.domain.retries import Attempt
from chatsvc.domain.sessions import Origin, Session, SessionDraft
from chatsvc.domain.turns import PastTurn, Turn
from chatsvc.limiter import CostlyRequestLimiter
from chatsvc.profiles import Profiles
from chatsvc.sessions.retries import RetryDetector
from chatsvc.sessions.screening import MessageScreen
from chatsvc.sessions.supplied_turns import SuppliedTurns, require_may_supply
from chatsvc.settings import Settings
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores


class SessionService:
    """Every method acts for a caller, and raises NotFound for a session that is not theirs."""

    def __init__(
        self,
        stores: Stores,
        settings: Settings,
        profiles: Profiles,
        supplied: SuppliedTurns,
        screen: MessageScreen,
        retries: RetryDetector,
        limiter: CostlyRequestLimiter,
        stop_turn: Callable[[Turn], None],
    ) -> None:
        self._stores = stores
        self._settings = settings
        self._profiles = profiles
        self._supplied = supplied
        self._screen = screen
        self._retries = retries
        self._limiter = limiter
        self._stop_turn = stop_turn

    def create(
        self,
        caller: Caller,
        profile: str = "default",
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[PastTurn] = (),
        origin: Origin | None = None,
        recorded: Sequence[PastTurn] = (),
        backend_metadata: Mapping[str, Any] | None = None,
        attempt: Attempt | None = None,
        language: str | None = None,
        client_id: str | None = None,
    ) -> Session:
        """Create a session. It begins with copies of `recorded` turns of the caller's, and then with `history`.

        All requests with one `client_id`, which is the client's own name for it, get the same session.
        """
        chosen, turns = self._profiles.choose(caller, profile), [*recorded, *history]
        require_may_supply(caller, chosen, history)
        _require_backend(caller, backend_metadata)
        _require_visible(title)
        draft = SessionDraft(
            caller.user,
            chosen.name,
            title or None,
            metadata or {},
            origin,
            backend_metadata=backend_metadata or {},
            language=language,
            client_id=client_id,
        )
        while client_id:
            with suppress(Conflict):
                return self._stores.transcripts.create(draft)
            if found := self.find_by_client_id(caller, client_id):
                return found
        with self._limiter.slot(caller.user) if turns else nullcontext():
            return self._stores.transcripts.create(draft, self._supplied.count(caller.user, chosen, turns), attempt)

    def create_conversation(
        self,
        caller: Caller,
        profile: str,
        metadata: Mapping[str, Any] | None,
        history: Sequence[PastTurn],
        attempt: Attempt,
    ) -> Session:
        """Create a session that begins with turns which no hook has seen yet. A retry gets its first attempt's."""
        require_may_supply(caller, chosen := self._profiles.choose(caller, profile), history)
        history = self._screen.turns(caller, chosen, None, history)
        # All requests for an empty conversation look alike, and each must get its own.
        recorded = attempt if history else None
        while not (first := self._retries.find_first_attempt(caller.user, recorded)):
            with suppress(Conflict):
                return self.create(caller, profile, None, metadata, history, "conversation", attempt=recorded)
        return first[0]

    def find_by_client_id(self, caller: Caller, client_id: str) -> Session | None:
        """The caller's session that has this ID of the client's own, if there is one."""
        return self._stores.sessions.find_by_client_id(caller.user, client_id)

    def get(self, caller: Caller, session_id: str) -> Session:
        """Read a session."""
        return self._stores.sessions.get_owned(caller.user, session_id)

    def page(self, caller: Caller, text: str | None, profile: str | None, request: PageRequest) -> Page[Session]:
        """A page of the caller's sessions by last activity; with `text` or `profile`, only those that match."""
        with self._limiter.slot(caller.user) if text else nullcontext():
            return self._stores.archive.with_matches(
                self._stores.sessions.list_for_user(caller.user, text, profile, request), text
            )

    def update(
        self,
        caller: Caller,
        session_id: str,
        title: str | None,
        metadata: Mapping[str, Any] | None,
        backend_metadata: Mapping[str, Any] | None = None,
        language: str | None = None,
    ) -> Session:
        """Replace any of these. None leaves a field as it is."""
        session, given = (
            self.get(caller, session_id),
            {"title": title, "metadata": metadata, "backend_metadata": backend_metadata, "language": language},
        )
        _require_backend(caller, backend_metadata)
        _require_visible(title)
        if changes := {name: value for name, value in given.items() if value is not None}:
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
        self._stores.soft_delete(session)
        if running := self._stores.turns.running(session):
            self._stop_turn(running)

    def fork(self, caller: Caller, session_id: str, through: int | None, origin: Origin | None = None) -> Session:
        """Copy the conversation into a new session, as it stands or as it stood after turn number `through`."""
        source = self.get(caller, session_id)
        if through is not None and through > source.turn_count:
            raise InvalidRequest(f"through: this session has only {source.turn_count} turns.")
        ended = source.running_turn - 1 if source.running_turn else source.turn_count
        with self._limiter.slot(caller.user):
            tree = self._stores.branches.tree(source)
            branch = tree.current if through is None else tree.path_to(through)
            fork = self._stores.transcripts.fork(source, [number for number in branch if number <= ended], origin)
        return self.get(caller, fork.id)

    def import_turns(self, caller: Caller, session_id: str, history: Sequence[PastTurn]) -> Session:
        """Add turns that took place elsewhere to the session with this ID. The caller must be allowed `history`."""
        session = self.get(caller, session_id)
        (profile := self._profiles.choose(caller, session.profile)).require_allowed(caller, "history")
        if empty := [index for index, turn in enumerate(history) if not turn.message.strip()]:
            raise InvalidRequest(f"turns.{empty[0]}.message: it is empty.")
        return self.append(caller, session, self._screen.turns(caller, profile, session, history))

    def append(
        self, caller: Caller, session: Session, history: Sequence[PastTurn], *, if_unchanged: bool = False
    ) -> Session:
        """Add turns to a session. With `if_unchanged`, it raises Conflict if that has grown since it was read."""
        require_may_supply(caller, profile := self._profiles.choose(caller, session.profile), history)
        with self._limiter.slot(caller.user):
            if past := self._supplied.count(caller.user, profile, history):
                self._stores.turn_writes.make_idle(session, session.turn_count + 1 if if_unchanged else None)
                return self._stores.transcripts.append(session, past, if_unchanged=if_unchanged)
        return session


def _require_visible(title: str | None) -> None:
    if title and not title.strip():
        raise InvalidRequest("title: it has nothing but spaces.")


def _require_backend(caller: Caller, backend_metadata: Mapping[str, Any] | None) -> None:
    if backend_metadata is not None:
        caller.require(Scope.DEVELOPER, "Setting backend_metadata")
