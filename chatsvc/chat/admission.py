"""Step one of a turn: everything that can be refused before anything is stored."""

from dataclasses import dataclass
from datetime import date

from chatsvc.chat.events import Ask, Steering
from chatsvc.chat.memory import Memory
from chatsvc.chat.profiles import Profile, Profiles
from chatsvc.domain import Caller, Scope, Session
from chatsvc.errors import InvalidRequest, MessageTooLong
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.frame import Parts
from chatsvc.settings import Settings
from chatsvc.storage.sessions import Clock


@dataclass(frozen=True)
class Admitted:
    ask: Ask
    profile: Profile
    assembler: Assembler
    question: Parts
    replaces: int | None  # as asked, unless history or an interruption says otherwise
    number: int = 0  # the number that the turn must get, if it matters


class Admission:
    def __init__(self, settings: Settings, profiles: Profiles, memory: Memory, clock: Clock) -> None:
        self._settings = settings
        self._profiles = profiles
        self._memory = memory
        self._clock = clock

    def to_session(self, caller: Caller, session: Session, ask: Ask, *, has_history: bool = False) -> Admitted:
        profile = self._profiles.choose(caller, ask.profile or session.profile)
        # Past the first turn, a user could carry one profile's replies into another.
        if profile.name != session.profile and session.turn_count and not caller.may(Scope.DEVELOPER):
            raise InvalidRequest(f"model: this session's profile is '{session.profile}', and it cannot be changed.")
        opening = not has_history and self._memory.is_opening(session, profile, ask.replaces)
        return self._admit(caller, profile, ask, opening=opening)

    def to_new_session(self, caller: Caller, profile_name: str, ask: Ask, *, has_history: bool) -> Admitted:
        profile = self._profiles.choose(caller, profile_name)
        return self._admit(caller, profile, ask, opening=bool(profile.settings.task) and not has_history)

    def require_size(self, field: str, text: str) -> None:
        if len(text) > (limit := self._settings.limits.message_chars):
            raise MessageTooLong(f"{field}: it has {len(text)} characters; the limit is {limit}.")

    def _admit(self, caller: Caller, profile: Profile, ask: Ask, *, opening: bool) -> Admitted:
        if ask.steering != Steering():
            caller.require(Scope.DEVELOPER, "Supplying instructions or sampling values")
            self.require_size("instructions", ask.steering.instructions or "")
        self.require_size("message", ask.message)
        if not ask.message.strip():
            raise InvalidRequest("message: it is empty.")
        assembler = profile.assembler(caller, self._today(), ask.steering)
        admitted = Admitted(ask, profile, assembler, Parts(ask.message, opening), ask.replaces)
        admitted.assembler.require_fit(admitted.question)
        return admitted

    def _today(self) -> date:
        return self._clock().astimezone(self._settings.timezone).date()
