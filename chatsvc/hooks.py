"""Runs the operator's checks of a message or a reply: first the one at a URL, and then any Python functions."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from chatsvc import metrics, tracing
from chatsvc.concurrency import Cancellation, Cancelled, DeadlineExceeded, call_within
from chatsvc.domain.errors import HookFailed
from chatsvc.domain.hooks import Allow, Block, Document, HookCall, HookName, PythonHook, Replace, Verdict
from chatsvc.domain.validation import describe_errors
from chatsvc.endpoints import Endpoint
from chatsvc.http_client import NetworkError
from chatsvc.logs import log
from chatsvc.settings import Settings

MAX_ANSWER_BYTES = 4 * 2**20
_VERDICT = TypeAdapter[Verdict](Annotated[Verdict, Field(discriminator="action")])

Check = Callable[[HookCall, Cancellation], Verdict]


class _BadAnswer(Exception):
    pass


class Hook:
    """One profile's `before_turn` or `after_reply`."""

    def __init__(self, name: HookName, profile: str, settings: Settings, functions: Sequence[PythonHook]) -> None:
        own, (url, own_functions) = settings.profiles[profile], _checkers(name, profile, settings, functions)
        self._endpoint = Endpoint(url, {}, settings.signing_secrets) if url else None
        self._checks: list[Check] = [partial(_post, self._endpoint)] if self._endpoint else []
        self._checks += [partial(_call, it.function) for it in own_functions]
        self._seconds = own.hook_timeout_seconds
        self._fails_open = own.if_hook_fails == "allow"

    def __bool__(self) -> bool:
        """Whether there is anything to run."""
        return bool(self._checks)

    def run(self, call: HookCall, cancellation: Cancellation | None = None) -> Verdict:
        """What all the checks say together. Each gets the text that the one before left. Raises HookFailed."""
        text, context, cancellation = call.text, list[Document](), cancellation or Cancellation(self._seconds)
        for check in self._checks:
            cancellation.restart_clock(self._seconds)
            if isinstance(verdict := self._run_one(check, replace(call, text=text), cancellation), Block):
                return verdict
            text = verdict.text if isinstance(verdict, Replace) else text
            context += verdict.context
        return Allow(context) if text == call.text else Replace(text, context)

    def close(self) -> None:
        """Close the idle connections."""
        if self._endpoint:
            self._endpoint.close()

    def _run_one(self, check: Check, call: HookCall, cancellation: Cancellation) -> Verdict:
        with tracing.span(call.hook, {"gen_ai.conversation.id": call.session_id}) as span:
            try:
                verdict = check(call, cancellation)
            except Cancelled:
                raise
            except Exception as error:
                cause = self._describe(error)
            else:
                span.set_attribute("chatsvc.hook.action", verdict.action)
                metrics.hook_calls.labels(call.hook, verdict.action).inc()
                return verdict
            tracing.note_error(span, HookFailed.code)
        metrics.hook_calls.labels(call.hook, "failed").inc()
        log.warning("hook_failed", hook=call.hook, profile=call.profile, cause=cause, allowed=self._fails_open)
        if self._fails_open:
            return Allow()
        raise HookFailed(f"The {call.hook} hook {cause}")

    def _describe(self, error: Exception) -> str:
        match error:
            case DeadlineExceeded():
                return f"did not answer within {self._seconds:g} seconds."
            case NetworkError():
                return f"could not be reached ({error.kind})."
            case _BadAnswer():
                return str(error)
        log.exception("hook_crashed")
        return "met an unexpected error; the service's log has the details."


def screened_alike(profile: str, settings: Settings, functions: Sequence[PythonHook]) -> frozenset[str] | None:
    """The profiles whose messages pass all of this one's `before_turn` checks. It is None if this one has none."""
    url, own = _checkers("before_turn", profile, settings, functions)
    others = {name: _checkers("before_turn", name, settings, functions) for name in settings.profiles}
    alike = (name for name, it in others.items() if url in (None, it[0]) and all(hook in it[1] for hook in own))
    return frozenset(alike) if url or own else None


def _checkers(
    name: HookName, profile: str, settings: Settings, functions: Sequence[PythonHook]
) -> tuple[str | None, list[PythonHook]]:
    own = settings.profiles[profile]
    url = own.before_turn if name == "before_turn" else own.after_reply
    return url, [it for it in functions if it.name == name and profile in (it.profiles or [profile])]


def _post(endpoint: Endpoint, call: HookCall, cancellation: Cancellation) -> Verdict:
    fields = {name: value for name, value in asdict(call).items() if value or name != "kind"}
    body = json.dumps(fields, ensure_ascii=False).encode()
    answer = endpoint.post(f"hook_{secrets.token_hex(16)}", body, cancellation, MAX_ANSWER_BYTES)
    if not 200 <= answer.status < 300:
        raise _BadAnswer(f"answered with status {answer.status}.")
    return _checked(_VERDICT.validate_json, answer.text)


def _call(function: Callable[[HookCall], Verdict | None], call: HookCall, cancellation: Cancellation) -> Verdict:
    verdict = call_within(cancellation, partial(function, call))
    return Allow() if verdict is None else _checked(_VERDICT.validate_python, verdict)


def _checked(validate: Callable[..., Verdict], answer: object) -> Verdict:
    try:
        return validate(answer)
    except ValidationError as error:
        # The error for an unknown action would quote it, and the user may see this message.
        is_unknown = error.errors()[0]["type"].startswith("union_tag")
        cause = "action: it should be allow, replace or block." if is_unknown else describe_errors(error)
        raise _BadAnswer(f"gave an answer that is not valid: {cause}") from None
