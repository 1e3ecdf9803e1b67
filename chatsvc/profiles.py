"""Profiles: the named uses of the service, each with a system text, a model and a memory policy."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import lru_cache, partial
from typing import Any

from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import Forbidden, InvalidRequest, MessageTooLong, SetupError
from chatsvc.domain.hooks import PythonHook
from chatsvc.domain.parts import as_text
from chatsvc.domain.requests import TurnOverrides, dump_supplied
from chatsvc.domain.text import digest
from chatsvc.domain.tools import ToolDefinition
from chatsvc.hooks import Hook, screened_alike
from chatsvc.models.catalog import Model
from chatsvc.models.embedding import EmbeddingModel
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.inputs import HistoryTurn, PromptInputs
from chatsvc.prompts.json_schema import JsonSchema
from chatsvc.prompts.reply_schema import schema_instruction
from chatsvc.prompts.sizes import Sizes
from chatsvc.prompts.system_text import SystemText
from chatsvc.prompts.window import WindowLimit, WindowPolicy
from chatsvc.settings import ProfileSettings, Settings
from chatsvc.settings.schema import Allowed

# Raise this when the contents of a hot copy change their meaning, so that older copies are not used.
HOT_COPY_VERSION = 7
_ANY_DAY = date(2000, 1, 1)
_NO_OVERRIDES = TurnOverrides()
_NOT_IN_VERSION = {"description", "offered", "requires", "formerly", "budget_per_day", "base_url", "api_key", "headers"}
_NOT_IN_VERSION |= {"proxy", "price", "timeout_seconds", "retries", "skip_seconds", "parallel"}
_ACTIONS = {
    "sampling": "Supplying sampling values",
    "history": "Supplying history that is not on record",
    "unstored": "A response with store: false",
}


class Profile:
    """A profile's settings, joined to its models and hooks. Raises SetupError if they cannot work."""

    def __init__(
        self,
        name: str,
        settings: ProfileSettings,
        models: Mapping[str, Model],
        embedding_model: EmbeddingModel | None = None,
        before_turn: Hook | None = None,
        after_reply: Hook | None = None,
        quotes_from: frozenset[str] | None = None,
    ) -> None:
        self.quotes_from = quotes_from  # with a `before_turn` hook, the profiles whose messages pass it too
        self.before_turn, self.after_reply = before_turn, after_reply
        self.fallbacks: Sequence[Profile] = ()  # this profile as it is for each of its model's fallbacks
        self.title_model = models[settings.title_model] if settings.title_model else None
        self.embedding_model = embedding_model
        self.name = name
        self.settings = settings
        self.model = model = models[settings.model]
        # Whatever changes answers changes this, and a new key or a larger budget does not.
        chosen = [settings.model_dump(exclude=_NOT_IN_VERSION), model.settings.model_dump(exclude=_NOT_IN_VERSION)]
        self.version = digest(json.dumps(chosen, sort_keys=True, default=str))[:12]
        self.summary_model = models[settings.summary_model or settings.model] if settings.summary else None
        self.refusal_patterns = tuple(pattern.pattern for pattern in settings.refusal_patterns)
        self.counter_name = model.chat_format.counter_name(settings.task, self.refusal_patterns)
        reach = settings.recall_scope, sorted(quotes_from or ())
        # A digest of the settings that decide what a hot copy holds. Changing them makes existing copies stale.
        self.history_digest = digest(f"{HOT_COPY_VERSION} {self.counter_name} {settings.summary} {reach}")[:8]
        self._base_format = replace(
            model.chat_format.prompt_format("", _ANY_DAY, settings.task, self.refusal_patterns),
            model=model.identity,
            takes_tools=model.settings.takes_tools,
            takes_images=model.settings.takes_images,
            cuts_only_for_room=True,
            joins_passages=True,
            says_when_back=True,
            asks_for_citations=not settings.reply_schema,
            drops_earlier_reasoning=model.settings.api == "anthropic",
        )
        self._sizes_for = lru_cache(maxsize=2)(
            partial(Sizes.of, settings, is_window_set=bool(model.settings.context_tokens))
        )
        self._format_for = lru_cache(maxsize=16)(self._new_format)
        try:
            self.schema = JsonSchema(settings.reply_schema) if settings.reply_schema else None
        except ValueError as error:
            raise SetupError(f"profiles.{name} is faulty: reply_schema {error}") from None
        try:
            self._system = SystemText(settings, model.chat_format.markers)
            self._system.render(_ANY_DAY, {})
        except ValueError as error:
            raise SetupError(f"profiles.{name} is faulty: {error}") from None
        if (
            (settings.reply_tokens or model.reasoning.reserved_tokens)
            and self.budget <= 0
            and not model.limits.is_provisional
        ):
            raise SetupError(
                f"profiles.{name}: reply_tokens ({self.sizes.reply}), with any reasoning_tokens, leaves no room for "
                f"a prompt in the context_tokens of models.{model.key} ({model.context_tokens})."
            )

    @property
    def sizes(self) -> Sizes:
        """How the model's window is divided. That changes when the service learns more about the model."""
        model = self.model
        return self._sizes_for(model.context_tokens, model.limits.max_reply, model.reasoning.reserved_tokens)

    @property
    def budget(self) -> int:
        """The most tokens that a prompt may have."""
        return self.sizes.budget

    @property
    def waits_for_summary(self) -> bool:
        """See `WindowPolicy`. A limit that the operator has set is kept to exactly."""
        return self.settings.summary and self.settings.summary_after_tokens is None

    def assembler(
        self,
        claims: Mapping[str, Any],
        day: date,
        overrides: TurnOverrides = TurnOverrides(),
        tools: Sequence[ToolDefinition] = (),
        sent_turns: int = 0,
    ) -> Assembler:
        """The assembler for one turn, with the system text filled in for the caller's claims and the day."""

        def system_on(day: date) -> str:
            try:
                return self._system.render(day, claims, overrides.instructions)
            except ValueError as error:
                raise InvalidRequest(f"The token's claims do not suit the profile '{self.name}': {error}") from None

        sizes, settings, model = self.sizes, self.settings, self.model
        budget = model.context_tokens - overrides.reply_tokens if overrides.reply_tokens else sizes.budget
        prompt_format = self._format_for(system_on(day), day, sizes.budget)
        if claims or overrides != _NO_OVERRIDES:
            prompt_format = replace(prompt_format, supplied=dump_supplied(overrides, claims))
        if tools:
            prompt_format = replace(prompt_format, tools=tuple(map(self._escaped, tools)))
        if overrides.reply_schema is not None:
            # It is the caller's text, so it goes with their message and not into the system text.
            prompt_format = replace(
                prompt_format, note=prompt_format.escape(schema_instruction(overrides.reply_schema))
            )
        policy = WindowPolicy(
            settings.max_turns,
            None if sizes.trim_after is None else WindowLimit(settings.summary_after_turns, sizes.trim_after),
            sizes.recall,
            sent_turns,
            self.waits_for_summary,
            model.settings.image_bytes,
            sizes.digest,
        )
        counter = model.chat_format.counter
        return Assembler(prompt_format, counter, budget, policy, sizes.history, system_on, model.limits.advice)

    def allows(self, caller: Caller, what: Allowed) -> bool:
        """Whether `caller` may supply this in a request."""
        return what in self.settings.allow or caller.has_scope(Scope.DEVELOPER)

    def require_allowed(self, caller: Caller, what: Allowed) -> None:
        """Raise Forbidden, naming the setting that would help, unless `caller` may supply this."""
        if not self.allows(caller, what):
            raise Forbidden(
                f"{_ACTIONS.get(what, f'Supplying {what}')} needs a token with the 'developer' scope, "
                f"or '{what}' in the setting profiles.{self.name}.allow."
            )

    def missing_claim(self, caller: Caller) -> str | None:
        """One of the claims that the profile `requires` and the caller lacks. No scope makes up for it."""
        required = {name: it if isinstance(it, list) else [it] for name, it in self.settings.requires.items()}
        return next(
            (name for name, it in required.items() if not (caller.is_local or caller.has_claim(name, it))), None
        )

    def require_claims(self, caller: Caller) -> None:
        """Raise Forbidden if the caller lacks one."""
        if claim := self.missing_claim(caller):
            raise Forbidden(f"The profile '{self.name}' needs a token with the right '{claim}' claim.")

    def count_tokens(self, turn: HistoryTurn) -> int:
        """The tokens that a turn takes in this profile's later prompts."""
        counter, prompt_format = self.model.chat_format.counter, self._format_for("", _ANY_DAY, self.budget)
        if turn.content:
            return counter.count_turn(prompt_format.turn_messages(turn))
        asked, answered = prompt_format.user_text(turn.message, turn.opening), prompt_format.reply_text(turn.reply)
        return counter.count(asked) + counter.count(answered)

    def prepare(self, turn: HistoryTurn, *, is_counted: bool = False) -> HistoryTurn:
        """A turn with all worked out that later prompts need to know of it, so that they need not read its texts."""
        wording = self._base_format.wording if self._base_format.is_verbatim(turn) else ""
        return turn._replace(tokens=turn.tokens if is_counted else self.count_tokens(turn), verbatim_in=wording)

    def abridge(self, turn: HistoryTurn) -> HistoryTurn:
        """See `Assembler.abridge`."""
        prompt_format = self._format_for("", _ANY_DAY, self.budget)
        return Assembler(prompt_format, self.model.chat_format.counter, self.budget).abridge(turn)

    @property
    def has_room(self) -> bool:
        """Whether any message fits beside the system text."""
        try:
            self.assembler({}, _ANY_DAY).require_fit(PromptInputs("a", opening=True))
        except MessageTooLong:
            return False
        return True

    def _escaped(self, tool: ToolDefinition) -> ToolDefinition:
        escape = self._base_format.escape
        return ToolDefinition(tool.name, escape(tool.description), json.loads(escape(as_text(tool.parameters))))

    def _new_format(self, system: str, day: date, budget: int) -> PromptFormat:
        return replace(self._base_format, system=system, day=day, budget=budget)


class Profiles:
    """All the configured profiles."""

    def __init__(
        self,
        settings: Settings,
        models: Mapping[str, Model],
        embedding_models: Mapping[str, EmbeddingModel] = {},
        hooks: Sequence[PythonHook] = (),
    ) -> None:
        if unknown := [name for hook in hooks for name in hook.profiles if name not in settings.profiles]:
            raise SetupError(f"A hook names the profile '{unknown[0]}'; there are: {', '.join(settings.profiles)}.")
        self.for_guests = _guest_profiles(settings, hooks)
        self._all: dict[str, Profile] = {}
        self._name_of = settings.profile_name
        for name, own in settings.profiles.items():
            joined = (
                embedding_models.get(own.embedding_model or "") if own.recall else None,
                Hook("before_turn", name, settings, hooks) or None,
                Hook("after_reply", name, settings, hooks) or None,
                screened_alike(name, settings, hooks),
            )
            self._all[name] = profile = Profile(name, own, models, *joined)
            changes = (
                {"model": it, "summary_model": own.summary_model or own.model} for it in profile.model.settings.fallback
            )
            profile.fallbacks = [Profile(name, own.model_copy(update=it), models, *joined) for it in changes]
            if budget := self._budget_over(name, settings):
                _require_prices(budget, own, models, embedding_models)

    def __iter__(self) -> Iterator[Profile]:
        return iter(self._all.values())

    def get(self, name: str) -> Profile | None:
        """The profile with this name, for work that has no caller."""
        return self._all.get(self._name_of(name))

    def is_same(self, name: str, other: str) -> bool:
        """Whether two names stand for one profile, as one that it had `formerly` does."""
        return self._name_of(name) == self._name_of(other)

    def offered_to(self, caller: Caller) -> list[Profile]:
        """The profiles that `caller` may use."""
        return [profile for profile in self if not self._missing_setting(caller, profile)]

    def default_for(self, caller: Caller) -> str:
        """The name of the profile for a request that names none."""
        is_limited = caller.is_guest and self.for_guests and "default" not in self.for_guests
        return self.for_guests[0] if is_limited else "default"

    def shows_reasoning(self, caller: Caller, name: str) -> bool:
        """Whether `caller` may see the reasoning in their turns under the profile with this name."""
        profile = self.get(name)
        return caller.has_scope(Scope.DEVELOPER) or bool(
            profile and profile.settings.show_reasoning and not profile.after_reply
        )

    def close(self) -> None:
        """Close the connections to the hooks."""
        for hook in filter(None, (hook for it in self for hook in (it.before_turn, it.after_reply))):
            hook.close()

    def choose(self, caller: Caller, name: str) -> Profile:
        """The profile with this name. Raises InvalidRequest if there is none, or Forbidden if it is not on offer."""
        if (name := self._name_of(name)) not in self._all:
            known = ", ".join(profile.name for profile in self.offered_to(caller))
            raise InvalidRequest(f"profile: there is none called '{name[:64]}'; there are: {known}.")
        if needed := self._missing_setting(caller, self._all[name]):
            raise Forbidden(f"The profile '{name}' is not on offer; it needs {needed}.")
        return self._all[name]

    def _budget_over(self, name: str, settings: Settings) -> str | None:
        """The setting of a budget that this profile's spending counts towards."""
        is_for_guests = settings.guests.enabled and name in self.for_guests
        amounts = {
            f"profiles.{name}.budget_per_day": settings.profiles[name].budget_per_day,
            "budgets.total_per_day": settings.budgets.total_per_day,
            "budgets.user_per_day": settings.budgets.user_per_day,
            "budgets.guests_per_day": is_for_guests and settings.budgets.guests_per_day,
        }
        return next((setting for setting, amount in amounts.items() if amount), None)

    def _missing_setting(self, caller: Caller, profile: Profile) -> str | None:
        """What it would take for `caller` to use the profile, if they may not."""
        if caller.is_guest and profile.name not in self.for_guests:
            return "a user who has signed in, or its name in the setting guests.profiles"
        if claim := profile.missing_claim(caller):
            return f"a token with the right '{claim}' claim"
        if not (profile.settings.offered or caller.has_scope(Scope.DEVELOPER)):
            return f"a token with the 'developer' scope, or the setting profiles.{profile.name}.offered"
        return None


def _require_prices(
    budget: str, profile: ProfileSettings, models: Mapping[str, Model], embedding_models: Mapping[str, EmbeddingModel]
) -> None:
    writers = [profile.model, *models[profile.model].settings.fallback, profile.summary_model, profile.title_model]
    hosted = {key: models[key].limits.hosted for key in writers if key and not models[key].settings.price}
    if (embedder := embedding_models.get(profile.embedding_model or "")) and not embedder.settings.price:
        hosted[embedder.key] = embedder.hosted
    if unpriced := [key for key, it in hosted.items() if not (it and it.price)]:
        raise SetupError(
            f"{budget} cannot be kept, since models.{unpriced[0]} has no price. "
            "Set its price, or `price = { prompt = 0 }` if it costs nothing."
        )


def _guest_profiles(settings: Settings, hooks: Sequence[PythonHook]) -> Sequence[str]:
    """A shipped profile that the operator has never looked at has none of their hooks and rules."""
    if settings.guests.profiles is not None:
        return settings.guests.profiles
    named = dict.fromkeys([*settings.own_profiles, *(name for hook in hooks for name in hook.profiles)])
    return [name for name in named if settings.profiles[name].offered] or ["default"]
