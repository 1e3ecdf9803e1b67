"""Has a profile's `before_turn` hook check every text that a request brings for a prompt, before it is stored."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import Blocked, HookFailed
from chatsvc.domain.hooks import Allow, Block, HookCall, InputKind, Replace, Verdict, as_sources
from chatsvc.domain.parts import (
    Content,
    Part,
    SourcePart,
    TextPart,
    ToolCall,
    ToolResult,
    as_text,
    outputs_of,
    reply_of,
)
from chatsvc.domain.requests import TurnOverrides, TurnRequest
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import require_length, require_storable_json
from chatsvc.domain.tools import Answers, CallerResult
from chatsvc.domain.turns import PastTurn
from chatsvc.profiles import Profile
from chatsvc.sessions.supplied_turns import MAX_IMPORTED_TURNS, require_few_enough
from chatsvc.settings.schema import LimitSettings
from chatsvc.storage.stores import Stores

# Each takes a call of the hook, so only a caller who may supply history can send more texts that are not on record.
MAX_UNRECORDED_TEXTS = 100
_KEYED = "keyed:"


@dataclass(frozen=True)
class MessageScreen:
    """A check raises Blocked, HookFailed or RateLimited. With no hook, it returns what it was given."""

    stores: Stores
    limits: LimitSettings
    keyed_digest: Callable[[str], str]  # one that cannot be made without the service's secret

    def request(self, caller: Caller, profile: Profile, session: Session | None, request: TurnRequest) -> TurnRequest:
        """The request as the hook leaves it, with any documents that the hook supplies for its message.

        A client that resends its history does not know what the hook made of it. So an earlier text is replaced
        again, and one that is blocked is left out, as it was when it was new.
        """
        if not profile.before_turn:
            return request
        self.stores.quotas.enforce_rate(caller.user)
        check = _Check(self, caller, profile, session)
        message = check.text(request.message)
        new_turn = replace(request.new_turn, message=message)
        new_turn = check.answered(new_turn) if request.steps else new_turn
        checked = replace(
            request,
            message=message,
            overrides=check.overrides(request.overrides),
            sources=list(map(check.source, request.sources)),
            results=check.results(request.results),
            steps=tuple(part for part in new_turn.content if part.step),
            history=replace(check, drops_blocked=True).turns(request.history),
        )
        is_changed = any(not isinstance(it, Allow) for it in check.verdicts.values())
        verdict = check.verdicts.get((request.message, None))
        return replace(
            checked,
            hook_sources=as_sources(verdict.context) if isinstance(verdict, Allow | Replace) else (),
            fingerprint_as_sent=self._hidden(request.fingerprint) if is_changed else request.fingerprint,
        )

    def turns(
        self, caller: Caller, profile: Profile, session: Session | None, turns: Sequence[PastTurn]
    ) -> Sequence[PastTurn]:
        """Turns that are to be added with no model call, as the hook leaves them."""
        if not (profile.before_turn and turns):
            return turns
        self.stores.quotas.enforce_rate(caller.user)
        return _Check(self, caller, profile, session).turns(turns)

    def joined(self, caller: Caller, profile: Profile, session: Session, turn: PastTurn, stored: Content) -> PastTurn:
        """A stored turn that has been given a reply or a tool's output, with only those new parts checked."""
        if not profile.before_turn:
            return turn
        return _Check(self, caller, profile, session).answered(turn, stored)

    def answers(self, caller: Caller, profile: Profile, session: Session, answers: Answers) -> Answers:
        """A user's results and reasons for a waiting turn, as the hook leaves them."""
        if not profile.before_turn:
            return answers
        check = _Check(self, caller, profile, session)
        approvals = [replace(it, reason=it.reason and check.text(it.reason, "reason")) for it in answers.approvals]
        return replace(answers, results=check.results(answers.results), approvals=approvals)

    def memory(self, caller: Caller, profiles: Iterable[Profile], text: str) -> str:
        """A memory that a user writes. It belongs to no one profile, so it passes the hook of each that uses it."""
        for profile in (it for it in profiles if it.before_turn and it.settings.uses_saved_memories):
            self.stores.quotas.enforce_rate(caller.user)
            text = _Check(self, caller, profile, None).text(text, "memory")
        return text

    def has_fingerprint(self, request: TurnRequest, stored: str) -> bool:
        """Whether a request is the one that was stored with this fingerprint, even if a hook changed that one."""
        return stored == (self._hidden(request.fingerprint) if stored.startswith(_KEYED) else request.fingerprint)

    def _hidden(self, fingerprint: str) -> str:
        """A plain fingerprint would let whoever reads the database confirm a guess at a text that was replaced."""
        return fingerprint if fingerprint.startswith(_KEYED) else _KEYED + self.keyed_digest(fingerprint)


@dataclass(frozen=True)
class _Check:
    """The hook's check of one request. It is asked once about each text."""

    screen: MessageScreen
    caller: Caller
    profile: Profile
    session: Session | None
    drops_blocked: bool = False  # a text that is blocked becomes empty, and does not refuse the request
    verdicts: dict[tuple[str, InputKind | None], Verdict] = field(default_factory=dict)

    def text(self, text: str, kind: InputKind | None = None) -> str:
        if not text.strip():
            return text
        if (text, kind) not in self.verdicts:
            self.verdicts[text, kind] = self._ask(text, kind)
        match self.verdicts[text, kind]:
            case Block(notice) if not self.drops_blocked:
                self.screen.stores.quotas.enforce_rate(self.caller.user, 1)
                raise Blocked(notice or "The message was blocked.")
            case Block():
                return ""
            case Replace(replacement):
                return replacement
        return text

    def overrides(self, overrides: TurnOverrides) -> TurnOverrides:
        instructions = overrides.instructions and self.text(overrides.instructions, "instructions")
        schema = overrides.reply_schema and self._value(overrides.reply_schema, "reply_schema")
        if not isinstance(schema, dict | None):
            raise HookFailed("The before_turn hook replaced the reply_schema with text that is not a JSON object.")
        return replace(overrides, instructions=instructions, reply_schema=schema)

    def source(self, source: SourcePart) -> SourcePart:
        name, title, text = (self.text(it, "context") for it in (source.id, source.title, source.text))
        return replace(source, id=name, title=title, text=text)

    def results(self, results: Sequence[CallerResult]) -> list[CallerResult]:
        return [replace(it, output=self._value(it.output, "tool_result")) for it in results]

    def answered(self, turn: PastTurn, passed: Content = ()) -> PastTurn:
        """A turn whose message has been checked already, as have any of its parts that are among `passed`."""
        [result] = self._answers_in([turn], self._unrecorded([turn]), passed)
        return result

    def turns(self, turns: Sequence[PastTurn]) -> list[PastTurn]:
        """What is on record word for word has passed the hook, or is a model's own."""
        require_few_enough(turns, 10 * MAX_IMPORTED_TURNS)
        unrecorded = self._unrecorded(turns)
        self._require_few(unrecorded)
        kept = []
        for turn in turns:
            message = self.text(turn.message) if turn.message in unrecorded else turn.message
            if not isinstance(self.verdicts.get((turn.message, None)), Block):
                kept.append(replace(turn, message=message))
        return self._answers_in(kept, unrecorded if kept == list(turns) else self._unrecorded(kept))

    def _answers_in(self, turns: Sequence[PastTurn], unrecorded: set[str], passed: Content = ()) -> list[PastTurn]:
        """Check the tools' outputs, and the replies that the caller has written."""
        recorded = self.screen.stores.match_candidates.recorded_outputs(self.caller.user, turns)
        new_outputs = {it for turn in turns for it in outputs_of(turn.content).items()} - recorded
        self._require_few(new_outputs)
        # Anyone else's reply is refused, unless it turns out to be the start of a stored one.
        written = unrecorded if self.profile.allows(self.caller, "history") else set()

        def checked(part: Part, turn: PastTurn) -> Part:
            if part in passed:
                return part
            if isinstance(part, ToolResult) and (part.id, part.text) in new_outputs:
                return replace(part, output=self._value(part.output, "tool_result"))
            if isinstance(part, TextPart) and turn.message in written:
                return replace(part, text=self.text(part.text, "reply"))
            if isinstance(part, ToolCall) and turn.message in written:
                arguments = self._value(part.arguments, "reply")
                return replace(part, arguments=arguments if isinstance(arguments, dict) else {})
            return part

        def with_parts_checked(turn: PastTurn) -> PastTurn:
            content = tuple(checked(part, turn) for part in turn.content or [TextPart(turn.reply)] * bool(turn.reply))
            return replace(turn, content=content, reply=reply_of(content))

        return list(map(with_parts_checked, turns))

    def _value(self, value: object, kind: InputKind) -> Any:
        """The hook is given a JSON value as text, and its replacement is read as JSON again if it can be."""
        if (checked := self.text(text := as_text(value), kind)) == text:
            return value
        with suppress(ValueError):
            return checked if isinstance(value, str) else require_storable_json(from_json(checked, allow_inf_nan=False))
        return checked

    def _unrecorded(self, turns: Sequence[PastTurn]) -> set[str]:
        candidates = self.screen.stores.match_candidates
        return candidates.not_on_record(self.caller.user, self.profile.name, turns) if turns else set()

    def _require_few(self, texts: set[Any]) -> None:
        require_few_enough(texts)
        if len(texts) > MAX_UNRECORDED_TEXTS:
            self.profile.require_allowed(self.caller, "history")

    def _ask(self, text: str, kind: InputKind | None) -> Verdict:
        assert self.profile.before_turn
        limits, session = self.screen.limits, self.session
        require_length(
            kind or "message", text, limits.tool_result_chars if kind == "tool_result" else limits.message_chars
        )
        session_id, metadata = (session.id, session.backend_metadata) if session else (None, {})
        call = HookCall("before_turn", text, self.caller.user, session_id, self.profile.name, metadata, kind)
        return self.profile.before_turn.run(call)
