"""The first step of a turn: every check that can be made before anything is stored."""

from dataclasses import dataclass

from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import InvalidRequest, SessionBusy
from chatsvc.domain.requests import AfterTurn, NewSession, TurnOverrides, TurnRequest, TurnTarget
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import require_length
from chatsvc.memory.window import WindowLoader
from chatsvc.profiles import Profile, Profiles
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import PromptInputs
from chatsvc.settings import Settings
from chatsvc.storage.stores import Stores


@dataclass(frozen=True)
class AdmittedTurn:
    """A request that has passed the checks, with what was worked out for it on the way."""

    request: TurnRequest
    profile: Profile
    assembler: Assembler
    question: PromptInputs  # the new message alone, with no history yet


class Admission:
    """Checks who may ask for what, and that the message fits. It writes nothing."""

    def __init__(self, stores: Stores, settings: Settings, profiles: Profiles, windows: WindowLoader) -> None:
        self._stores = stores
        self._settings = settings
        self._profiles = profiles
        self._windows = windows

    def find_session(self, caller: Caller, target: TurnTarget) -> Session | None:
        """The caller's session that a request is for, or None if it asks for a new one. Raises NotFound."""
        if isinstance(target, NewSession):
            return None
        session = self._stores.sessions.get_owned(caller.user, target.session_id)
        if isinstance(target, AfterTurn):
            previous = self._stores.turns.get(session, target.number)
            if previous.status == "running":
                raise SessionBusy.with_turn(session.id, previous.number)
        return session

    def admit(self, caller: Caller, session: Session | None, request: TurnRequest) -> AdmittedTurn:
        """Check a request for the session that `find_session` gave. Raises the error that refuses it, if any."""
        profile = self._choose_profile(caller, session, request)
        limit = self._settings.limits.message_chars
        if request.overrides != TurnOverrides():
            caller.require(Scope.DEVELOPER, "Supplying instructions or sampling values")
            require_length("instructions", request.overrides.instructions or "", limit)
        require_length("message", request.message, limit)
        if not request.message.strip():
            raise InvalidRequest("message: it is empty.")
        today = self._stores.clock().astimezone(self._settings.timezone).date()
        assembler = profile.assembler(caller, today, request.overrides)
        question = PromptInputs(request.message, self._is_opening(session, profile, request))
        assembler.require_fit(question)
        return AdmittedTurn(request, profile, assembler, question)

    def _choose_profile(self, caller: Caller, session: Session | None, request: TurnRequest) -> Profile:
        if isinstance(request.target, NewSession):
            return self._profiles.choose(caller, request.target.profile)
        assert session
        profile = self._profiles.choose(caller, request.profile or session.profile)
        # After the first turn, a change would let a user carry one profile's replies into another.
        if profile.name != session.profile and session.turn_count and not caller.has_scope(Scope.DEVELOPER):
            raise InvalidRequest(f"model: this session's profile is '{session.profile}', and it cannot be changed.")
        return profile

    def _is_opening(self, session: Session | None, profile: Profile, request: TurnRequest) -> bool:
        if request.history or not profile.settings.task:
            return False
        return not session or self._windows.is_opening(session, profile, request.replaces)
