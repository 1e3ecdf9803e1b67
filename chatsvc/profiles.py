"""Profiles: the named uses of the service, each with a system text, a model and a memory policy."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date
from functools import lru_cache

from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import Forbidden, InvalidRequest, MessageTooLong, SetupError
from chatsvc.domain.requests import TurnOverrides
from chatsvc.domain.text import digest
from chatsvc.models.catalog import Model
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.inputs import PromptInputs
from chatsvc.prompts.reply_schema import ReplySchema
from chatsvc.prompts.system_text import SystemText
from chatsvc.prompts.window import WindowLimit, WindowPolicy
from chatsvc.settings import ProfileSettings, Settings

DEFAULT_REPLY_TOKENS = 1024
# Raise this when the contents of a hot copy change their meaning, so that older copies are not used.
HOT_COPY_VERSION = 2
_ANY_DAY = date(2000, 1, 1)


class Profile:
    """A profile's settings, joined to its models. Raises SetupError if they cannot work."""

    def __init__(self, name: str, settings: ProfileSettings, models: Mapping[str, Model]) -> None:
        self.name = name
        self.settings = settings
        self.model = model = models[settings.model]
        self.summary_model = models[settings.summary_model or settings.model] if settings.summary else None
        is_large = model.context_tokens >= 2 * DEFAULT_REPLY_TOKENS
        self.reply_tokens = settings.reply_tokens or (DEFAULT_REPLY_TOKENS if is_large else model.context_tokens // 4)
        self.budget = model.context_tokens - self.reply_tokens - model.reasoning.reserved_tokens
        self.refusal_patterns = tuple(pattern.pattern for pattern in settings.refusal_patterns)
        self.counter_name = model.chat_format.counter_name(settings.task, self.refusal_patterns)
        # A digest of the settings that decide what a hot copy holds. Changing them makes existing copies stale.
        self.history_digest = digest(f"{HOT_COPY_VERSION} {self.counter_name} {settings.summary}")[:8]
        self._policy = WindowPolicy(
            settings.max_turns,
            WindowLimit(settings.summary_after_turns, settings.summary_after_tokens) if settings.summary else None,
            settings.recall_tokens if settings.recall else 0,
        )
        self._base_format = model.chat_format.prompt_format("", _ANY_DAY, settings.task, self.refusal_patterns)
        self._format_for = lru_cache(maxsize=16)(self._new_format)
        try:
            self.schema = ReplySchema(settings.reply_schema) if settings.reply_schema else None
            self._system = SystemText(settings, model.chat_format.markers)
            self._system.render(_ANY_DAY, {})
        except ValueError as error:
            raise SetupError(f"profiles.{name} is faulty: {error}") from None
        if self.budget <= 0:
            raise SetupError(
                f"profiles.{name}: reply_tokens ({self.reply_tokens}), with any reasoning_tokens, leaves no room for "
                f"a prompt in context_tokens ({model.context_tokens})."
            )

    def assembler(self, caller: Caller, day: date, overrides: TurnOverrides = TurnOverrides()) -> Assembler:
        """The assembler for one turn, with the system text filled in for this caller and day."""
        try:
            system = self._system.render(day, caller.claims, overrides.instructions)
        except ValueError as error:
            raise InvalidRequest(f"The token's claims do not suit the profile '{self.name}': {error}") from None
        budget = self.model.context_tokens - overrides.reply_tokens if overrides.reply_tokens else self.budget
        return Assembler(self._format_for(system, day), self.model.chat_format.counter, budget, self._policy)

    def count_tokens(self, message: str, reply: str, opening: bool = False) -> int:
        """The tokens that a turn's two texts take in this profile's prompts."""
        count, prompt_format = self.model.chat_format.counter.count, self._base_format
        return count(prompt_format.user_text(message, opening)) + count(prompt_format.reply_text(reply))

    @property
    def has_room(self) -> bool:
        """Whether any message fits beside the system text."""
        try:
            self.assembler(Caller(""), _ANY_DAY).require_fit(PromptInputs("a", opening=True))
        except MessageTooLong:
            return False
        return True

    def _new_format(self, system: str, day: date) -> PromptFormat:
        return replace(self._base_format, system=system, day=day)


class Profiles:
    """All the configured profiles."""

    def __init__(self, settings: Settings, models: Mapping[str, Model]) -> None:
        self._all = {name: Profile(name, profile, models) for name, profile in settings.profiles.items()}

    def __iter__(self) -> Iterator[Profile]:
        return iter(self._all.values())

    def get(self, name: str) -> Profile | None:
        """The profile with this name, for work that has no caller."""
        return self._all.get(name)

    def offered_to(self, caller: Caller) -> list[Profile]:
        """The profiles that `caller` may use."""
        return [profile for profile in self if profile.settings.offered or caller.has_scope(Scope.DEVELOPER)]

    def choose(self, caller: Caller, name: str) -> Profile:
        """The profile with this name. Raises InvalidRequest if there is none, or Forbidden if it is not on offer."""
        if name not in self._all:
            known = ", ".join(profile.name for profile in self.offered_to(caller))
            raise InvalidRequest(f"profile: there is none called '{name[:64]}'; there are: {known}.")
        if not (self._all[name].settings.offered or caller.has_scope(Scope.DEVELOPER)):
            raise Forbidden(f"The profile '{name}' is not on offer; it needs a token with the 'developer' scope.")
        return self._all[name]
