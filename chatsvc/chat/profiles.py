"""Profiles, each joined to its model and checked at start-up."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date
from functools import lru_cache

from chatsvc.chat.events import Steering
from chatsvc.chat.structured import ReplySchema
from chatsvc.domain import Caller, Scope, digest
from chatsvc.errors import Forbidden, InvalidRequest, MessageTooLong, SetupError
from chatsvc.models.catalog import Model
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.frame import Exchange, Frame, Parts
from chatsvc.prompts.system import SystemText
from chatsvc.prompts.window import Limit, WindowPolicy
from chatsvc.settings import ProfileSettings, Settings

USUAL_REPLY_TOKENS = 1024
_ANY_DAY = date(2000, 1, 1)


class Profile:
    def __init__(self, name: str, settings: ProfileSettings, models: Mapping[str, Model]) -> None:
        self.name = name
        self.settings = settings
        self.model = model = models[settings.model]
        self.summary_model = models[settings.summary_model or settings.model] if settings.summary else None
        roomy = model.context_tokens >= 2 * USUAL_REPLY_TOKENS
        self.reply_tokens = settings.reply_tokens or (USUAL_REPLY_TOKENS if roomy else model.context_tokens // 4)
        self.budget = model.context_tokens - self.reply_tokens
        self.counter_name = model.dialect.counter_name(settings.task)
        # Whatever decides the contents of a hot copy, besides the session's own version.
        patterns = [pattern.pattern for pattern in settings.refusal_patterns]
        self.stamp = digest(f"{self.counter_name} {settings.summary} {patterns}")[:8]
        self._policy = WindowPolicy(
            settings.max_turns,
            Limit(settings.summary_after_turns, settings.summary_after_tokens) if settings.summary else None,
            settings.recall_tokens if settings.recall else 0,
        )
        self._bare_frame = model.dialect.frame("", _ANY_DAY, settings.task)
        self._frame = lru_cache(maxsize=16)(self._new_frame)
        try:
            self.schema = ReplySchema(settings.reply_schema) if settings.reply_schema else None
            self._system = SystemText(settings, model.dialect.markers)
            self._system.render(_ANY_DAY, {})
        except ValueError as error:
            raise SetupError(f"profiles.{name} is faulty: {error}") from None
        if self.budget <= 0:
            raise SetupError(
                f"profiles.{name}: reply_tokens ({self.reply_tokens}) leaves no room for a prompt in "
                f"context_tokens ({model.context_tokens})."
            )

    def assembler(self, caller: Caller, day: date, steering: Steering = Steering()) -> Assembler:
        try:
            system = self._system.render(day, caller.claims, steering.instructions)
        except ValueError as error:
            raise InvalidRequest(f"The token's claims do not suit the profile '{self.name}': {error}") from None
        budget = self.model.context_tokens - (steering.reply_tokens or self.reply_tokens)
        return Assembler(self._frame(system, day), self.model.dialect.meter, budget, self._policy)

    def counted(self, turn: Exchange) -> Exchange:
        count, frame = self.model.dialect.meter.count, self._bare_frame
        tokens = count(frame.user_text(turn.message, turn.opening)) + count(frame.defused(turn.reply))
        return replace(turn, tokens=tokens)

    def is_refusal(self, reply: str) -> bool:
        return any(pattern.search(reply) for pattern in self.settings.refusal_patterns)

    @property
    def has_room(self) -> bool:
        """Whether any message fits beside the system text."""
        try:
            self.assembler(Caller(""), _ANY_DAY).require_fit(Parts("a", opening=True))
        except MessageTooLong:
            return False
        return True

    def _new_frame(self, system: str, day: date) -> Frame:
        return replace(self._bare_frame, system=system, day=day)


class Profiles:
    def __init__(self, settings: Settings, models: Mapping[str, Model]) -> None:
        self._all = {name: Profile(name, profile, models) for name, profile in settings.profiles.items()}

    def __iter__(self) -> Iterator[Profile]:
        return iter(self._all.values())

    def offered_to(self, caller: Caller) -> list[Profile]:
        return [profile for profile in self if profile.settings.offered or caller.may(Scope.DEVELOPER)]

    def choose(self, caller: Caller, name: str) -> Profile:
        if name not in self._all:
            known = ", ".join(profile.name for profile in self.offered_to(caller))
            raise InvalidRequest(f"profile: there is none called '{name[:64]}'; there are: {known}.")
        if not (self._all[name].settings.offered or caller.may(Scope.DEVELOPER)):
            raise Forbidden(f"The profile '{name}' is not on offer; it needs a token with the 'developer' scope.")
        return self._all[name]
