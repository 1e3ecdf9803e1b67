"""Every check of a request that can be made before anything is stored."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, datetime

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import Blocked, BudgetExceeded, HookFailed, InvalidRequest, RateLimited
from chatsvc.domain.hooks import as_sources
from chatsvc.domain.parts import ServiceNote, SourcePart, as_text, before_step, next_step, reply_of, sent_sources
from chatsvc.domain.requests import ExistingSession, NewSession, TurnOptions, TurnOverrides, TurnRequest, TurnTarget
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import repair_text, require_length
from chatsvc.domain.tools import Answers
from chatsvc.domain.turns import Step, Turn, Usage
from chatsvc.knowledge.search import KnowledgeSearch
from chatsvc.memory.window import WindowLoader
from chatsvc.profiles import Profile, Profiles
from chatsvc.prompts.assembly import Assembler
from chatsvc.prompts.inputs import PromptInputs
from chatsvc.prompts.json_schema import JsonSchema
from chatsvc.sessions.attachments import FileSource, attach
from chatsvc.sessions.matching import HistoryMatcher
from chatsvc.sessions.screening import MessageScreen
from chatsvc.sessions.supplied_turns import require_within_limits
from chatsvc.settings import Settings
from chatsvc.settings.schema import Allowed
from chatsvc.storage.stores import Stores
from chatsvc.tools.catalog import ToolCatalog, Toolset
from chatsvc.wording import Wording

# A hook's documents and those from collections may take this share of what the message leaves of the budget.
FOUND_SOURCES_SHARE = 0.5


@dataclass(frozen=True)
class AdmittedTurn:
    """A turn that has passed the checks, with what was worked out for it on the way."""

    profile: Profile
    options: TurnOptions
    tools: Toolset
    schema: JsonSchema | None
    assembler: Assembler
    question: PromptInputs  # the new message with its files, and no history yet
    # Those of the user's token, for tools. They are never stored, so a run that no request began has none.
    claims: Mapping[str, object] = field(default_factory=dict, repr=False)

    def draft(self, session_id: str, user: str, request: TurnRequest, now: datetime) -> Turn:
        """The running turn for a request, with no number yet. It has any steps that the client sent."""
        first_step, fields = next_step(request.steps), request.response_fields
        return Turn(
            session_id=session_id,
            number=0,
            user=user,
            profile=self.profile.name,
            message=request.message,
            created_at=now,
            reply=reply_of(request.steps),
            model=self.profile.model.name,
            profile_version=self.profile.version,
            opening=self.question.opening,
            replaces=request.replaces,
            message_id=request.message_id,
            content=self.question.content + request.steps,
            steps=(Step("tool_calls", Usage()),) * (first_step - 1),
            response_fields={first_step: fields or {}} if fields or first_step > 1 else {},
            message_stays=not (request.replaces or request.sent_history or fields is not None),
        )

    def with_found(self, sources: Sequence[SourcePart]) -> "AdmittedTurn":
        """The same turn with as many of these documents as fit. Raises MessageTooLong if its message does not."""
        free = self.assembler.budget - self.assembler.require_fit(self.question)
        if not sources:
            return self
        fitting = self.assembler.choose_sources(sources, int(FOUND_SOURCES_SHARE * free))
        return replace(self, question=replace(self.question, content=(*self.question.content, *fitting)))

    def with_profile(self, profile: Profile) -> "AdmittedTurn":
        """The same turn for one of its profile's fallbacks, whose model has its own tokenizer and window."""
        if profile is self.profile:
            return self
        return replace(
            self, profile=profile, assembler=_assembler(profile, self.options, self.tools, self.assembler.format.day)
        )


class Admission:
    """Checks who may ask for what, and that the message fits. It stores nothing of the turn."""

    def __init__(
        self,
        stores: Stores,
        settings: Settings,
        profiles: Profiles,
        windows: WindowLoader,
        tools: ToolCatalog,
        screen: MessageScreen,
        matcher: HistoryMatcher,
        knowledge: KnowledgeSearch,
        wording: Wording,
    ) -> None:
        self._wording = wording
        self._stores = stores
        self._settings = settings
        self._profiles = profiles
        self._windows = windows
        self._tools = tools
        self._screen = screen
        self._matcher = matcher
        self._knowledge = knowledge

    def find_session(self, caller: Caller, target: TurnTarget) -> Session | None:
        """The caller's session that a request names, if it names one. Raises NotFound."""
        return (
            None if isinstance(target, NewSession) else self._stores.sessions.get_owned(caller.user, target.session_id)
        )

    def screen(self, caller: Caller, session: Session | None, request: TurnRequest) -> TurnRequest:
        """The request without any messages from staff in its history, and as its `before_turn` hook leaves it.

        This comes before anything else reads its text.
        """
        history = request.history and self._matcher.without_staff_messages(caller.user, request.history)
        if history is not request.history:
            request = replace(request, history=history, fingerprint_as_sent=request.fingerprint)
        profile = self._choose_profile(caller, session, request)
        # The request may name another profile, and its text still end up under the session's.
        if session and session.profile != profile.name and (own := self._profiles.get(session.profile)):
            request = replace(self._screen.request(caller, own, session, request), hook_sources=())
        return self._screen.request(caller, profile, session, request)

    def screen_answers(self, caller: Caller, session: Session, number: int, answers: Answers) -> Answers:
        """A user's answers to a turn's calls, as the hook of that turn's profile leaves them."""
        if not (answers.results or any(it.reason for it in answers.approvals)):
            return answers
        turn = self._stores.turns.get(session, number)
        return self._screen.answers(caller, self.profile_of(turn), session, answers)

    def admit(
        self, caller: Caller, session: Session | None, request: TurnRequest, files: FileSource | None = None
    ) -> AdmittedTurn:
        """Check a request for a turn in this session, or in a new one. Raises the error that refuses it, if any."""
        profile = self._choose_profile(caller, session, request)
        options = self.options_for(caller, profile, request, next_step(request.steps))
        require_length("message", request.message, self._settings.limits.message_chars)
        if not (request.has_message or request.steps):
            raise InvalidRequest("message: it is empty.")
        has_earlier = any(turn.message for turn in request.sent_history)
        is_opening = not has_earlier and self._is_opening(session, profile, request.message, request.replaces)
        sources = request.sources or self._sources_to_keep(session, request)
        admitted = self._prepare(profile, options, PromptInputs(request.message, is_opening, content=(*sources,)))
        admitted, for_human = replace(admitted, claims=caller.claims), bool(session and session.handler == "human")
        if request.attachments:
            source = files or self._stores.files
            question = attach(
                admitted.question,
                caller.user,
                request.attachments,
                source,
                profile,
                admitted.assembler,
                for_human=for_human,
            )
            admitted = replace(admitted, question=question)
        if for_human:  # what a model cannot take is left out of its later prompts
            return admitted
        self.require_budget(caller.user, profile.name, session, request.message)
        return self._with_found_sources(admitted, caller.user, session, request)

    def admit_late_answer(self, session: Session, unanswered: Turn, note: ServiceNote) -> AdmittedTurn:
        """Prepare a turn that answers a stored message, with the documents that it would have had at once."""
        options = self._stores.turns.options(session, unanswered.number).for_later_turn
        admitted = self._prepare(
            profile := self.profile_of(replace(unanswered, profile=session.profile)),
            options,
            PromptInputs("", content=(note,)),
        )
        self.require_budget(session.user, profile.name, session, unanswered.message)
        request = TurnRequest(ExistingSession(session.id), unanswered.message, replaces=unanswered.number)
        with suppress(Blocked, HookFailed, RateLimited):  # the message passed when it was stored
            request = self._screen.request(Caller(session.user, claims=options.claims), profile, session, request)
        return self._with_found_sources(admitted, session.user, session, request)

    def require_budget(self, user: str, profile: str, session: Session | None, message: str) -> None:
        """Raise BudgetExceeded, in the user's language, if one of the budgets over this turn is spent."""
        if wait := self._stores.budgets.seconds_to_wait(user, profile):
            raise BudgetExceeded(
                self._wording.say("budget_exceeded", session.id if session else None, message), retry_after=wait
            )

    def options_for(self, caller: Caller, profile: Profile, request: TurnRequest, first_step: int) -> TurnOptions:
        """Check what a request supplies besides its message, for a turn that is at this step."""
        overrides, limits = request.overrides, self._settings.limits
        _require_allowed(caller, profile, request)
        if name := unsupported_parameter(profile, overrides):
            raise InvalidRequest(f"{name}: the model of the profile '{profile.name}' does not take it.")
        require_length("instructions", overrides.instructions or "", limits.message_chars)
        require_length("context", "".join(source.text for source in request.sources), limits.message_chars)
        require_within_limits("messages", (request.original or request).steps, limits)
        for result in request.results:
            require_length("A tool's output", as_text(result.output), limits.tool_result_chars)
        claims = {name: caller.claims[name] for name in profile.settings.claims if name in caller.claims}
        claims = json.loads(repair_text(json.dumps(claims, ensure_ascii=False))) if claims else {}  # they may be stored
        return TurnOptions(overrides, claims, first_step, len(request.sent_history), request.begun)

    def profile_of(self, turn: Turn) -> Profile:
        """The profile of a stored turn. Raises InvalidRequest if the settings no longer have it."""
        if not (profile := self._profiles.get(turn.profile)):
            raise InvalidRequest(f"The turn's profile, '{turn.profile}', does not exist any more.")
        return profile

    def readmit(self, session: Session, turn: Turn, options: TurnOptions | None = None) -> AdmittedTurn:
        """Prepare to take a stored turn further, under today's settings. Its caller was checked when it was stored.

        It keeps the options that it had, unless it is given others.
        """
        profile = self.profile_of(turn)
        is_opening = (
            self._is_opening(session, profile, turn.message)
            if turn.status == "queued" and turn.subject
            else turn.opening
        )
        question = PromptInputs(turn.message, is_opening, content=before_step(turn.content, 1))
        return self._prepare(profile, options or self._stores.turns.options(session, turn.number), question)

    def _with_found_sources(
        self, admitted: AdmittedTurn, user: str, session: Session | None, request: TurnRequest
    ) -> AdmittedTurn:
        """Add what fits of a hook's documents and those of the collections. Raises MessageTooLong."""
        profile, found = admitted.profile, [*request.hook_sources]
        if profile.settings.knowledge and not request.begun:
            found += as_sources(self._knowledge.for_turn(user, session, profile.name, request))
        return admitted.with_found(found)

    def _prepare(self, profile: Profile, options: TurnOptions, question: PromptInputs) -> AdmittedTurn:
        today = self._stores.clock().astimezone(self._settings.timezone).date()
        return prepare(profile, options, question, self._tools, today)

    def _choose_profile(self, caller: Caller, session: Session | None, request: TurnRequest) -> Profile:
        if isinstance(request.target, NewSession):
            return self._profiles.choose(caller, request.target.profile)
        assert session
        profile = self._profiles.choose(caller, request.profile or session.profile)
        # After the first turn, a change would let a user carry one profile's replies into another.
        if profile.name != session.profile and session.turn_count and not profile.allows(caller, "history"):
            raise InvalidRequest(
                f"model: this session's profile is '{session.profile}'. Changing it needs a token with the "
                f"'developer' scope, or 'history' in the setting profiles.{profile.name}.allow."
            )
        return profile

    def _sources_to_keep(self, session: Session | None, request: TurnRequest) -> Sequence[SourcePart]:
        """A regeneration answers from the same documents. The client cannot send them, as it has only their titles."""
        if not (session and request.replaces and request.replaces <= session.turn_count):
            return ()
        replaced = self._stores.turns.get(session, request.replaces)
        return sent_sources(replaced.content) if replaced.message == request.message else ()

    def _is_opening(self, session: Session | None, profile: Profile, message: str, replaces: int | None = None) -> bool:
        return bool(profile.settings.task) and (not session or self._windows.is_first(session, message, replaces))


def prepare(
    profile: Profile, options: TurnOptions, question: PromptInputs, catalog: ToolCatalog, today: date
) -> AdmittedTurn:
    """Join a message to its profile's tools and assembler. Raises InvalidRequest if the options do not suit those."""
    overrides, schema = options.overrides, profile.schema
    if overrides.tools and not profile.model.settings.takes_tools:
        raise InvalidRequest(
            f"tools: the model of the profile '{profile.name}' cannot call tools. "
            f"See models.{profile.model.key}.tools in the settings."
        )
    if overrides.reply_schema is not None:
        if schema:
            raise InvalidRequest(f"reply_schema: the profile '{profile.name}' has a schema of its own.")
        try:
            schema = JsonSchema.of_request(overrides.reply_schema)
        except ValueError as error:
            raise InvalidRequest(f"reply_schema: it {error}.") from None
    tools = catalog.toolset(profile.settings.tools, overrides.tools or ())
    return AdmittedTurn(profile, options, tools, schema, _assembler(profile, options, tools, today), question)


def _require_allowed(caller: Caller, profile: Profile, request: TurnRequest) -> None:
    overrides = (request.original or request).overrides
    sampling = (overrides.temperature, overrides.top_p, overrides.stop, overrides.parameters)
    raises_cap = (overrides.reply_tokens or 0) > profile.sizes.reply
    supplied: dict[Allowed, bool] = {
        "instructions": overrides.instructions is not None,
        "sampling": raises_cap or any(value is not None for value in sampling),
        "tools": bool(overrides.tools),
        "context": bool((request.original or request).sources),
    }
    for name, is_supplied in supplied.items():
        if is_supplied:
            profile.require_allowed(caller, name)


def unsupported_parameter(profile: Profile, overrides: TurnOverrides) -> str | None:
    """The embedded model takes no further parameters, the Responses API has no seed, and the Messages API has one."""
    model = profile.model.settings
    for name in overrides.parameters or ():
        lacks_it = (
            name != "reasoning_effort" if model.api == "anthropic" else model.api == "responses" and name == "seed"
        )
        if lacks_it or not model.base_url:
            return name
    return None


def _assembler(profile: Profile, options: TurnOptions, tools: Toolset, day: date) -> Assembler:
    definitions = [tool.definition for tool in tools.values()]
    return profile.assembler(options.claims, day, options.overrides, definitions, options.sent_turns)
