"""Runs a step's calls, all at once. Whatever goes wrong with one becomes a result that the model can read."""

import queue
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from chatsvc import metrics, tracing
from chatsvc.concurrency import Cancellation, Cancelled, DeadlineExceeded, spawn
from chatsvc.domain.callers import claim_at
from chatsvc.domain.errors import StorageUnavailable
from chatsvc.domain.hooks import Documents, as_sources
from chatsvc.domain.parts import CallState, SourcePart, ToolCall, as_text
from chatsvc.domain.quotes import Reference
from chatsvc.domain.text import repair_text, require_storable_json
from chatsvc.domain.tools import Invocation
from chatsvc.logs import log
from chatsvc.prompts.steps import shortened
from chatsvc.tools.catalog import Toolset
from chatsvc.tools.tool import NoAnswer, Tool, Unreachable

_MAY_HAVE_RUN = "It may or may not have taken effect. Do not repeat it without checking first."
# After its own time limit, a call has this long to notice that.
GRACE_SECONDS = 5
# A forwarded claim is taken out of a result if it is at least this long. A shorter one may be an ordinary word.
MIN_SECRET_CHARS = 12
_DOCUMENTS = TypeAdapter[Documents](Documents)


class Outcome(NamedTuple):
    """How a call ended."""

    call: ToolCall
    state: CallState
    output: object
    sources: Sequence[SourcePart] = ()
    quotes: tuple[Reference, ...] = ()


def time_limit(calls: Sequence[ToolCall], tools: Toolset) -> float:
    """The seconds within which all of these calls have ended."""
    return max(tool.timeout_seconds if (tool := tools.get(it.name)) else 0 for it in calls) + GRACE_SECONDS


def claims_for(tool: Tool | None, claims: Mapping[str, object]) -> dict[str, object]:
    """Those of a token's claims that the tool is sent."""
    found = {path: claim_at(claims, path) for path in tool.forward_claims} if tool else {}
    return {path: value for path, value in found.items() if value is not None}


def run_calls(
    invocations: Sequence[Invocation], tools: Toolset, max_chars: int, cancellation: Cancellation
) -> Generator[Outcome, None, None]:
    """Yield each call's outcome as soon as it is known. A call that is cancelled has none.

    The calls must have been committed as `running` by this worker, and must never be given to this function again.
    """
    finished = queue.SimpleQueue[Outcome | None]()
    seconds = [tool.timeout_seconds if (tool := tools.get(it.call.name)) else 0 for it in invocations]
    cancellations = list(map(Cancellation, seconds))

    def run(invocation: Invocation, its_cancellation: Cancellation) -> None:
        outcome = None
        try:
            outcome = _traced(invocation, tools.get(invocation.call.name), its_cancellation)
            outcome = outcome._replace(output=_without_claims(outcome.output, invocation.claims))
            outcome = _with_sources_apart(outcome, max_chars)
            outcome = outcome._replace(output=_storable(outcome.output, max_chars))
        except Cancelled:
            pass
        finally:
            finished.put(outcome)

    def cancel_all() -> None:
        for it in cancellations:
            it.cancel()

    cancellation.restart_clock(time_limit([it.call for it in invocations], tools))
    try:
        with cancellation.interrupting(cancel_all):
            cancellation.check()
            for pair in zip(invocations, cancellations, strict=True):
                spawn(partial(run, *pair))
            for _ in invocations:
                if outcome := finished.get():
                    yield outcome
    finally:
        cancel_all()


def _traced(invocation: Invocation, tool: Tool | None, cancellation: Cancellation) -> Outcome:
    call = invocation.call
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.conversation.id": invocation.session_id,
    }
    with tracing.span(f"execute_tool {call.name}", attributes) as span:
        if (outcome := _run(invocation, tool, cancellation)).state != "done":
            tracing.note_error(span, outcome.state)
        return outcome


def _run(invocation: Invocation, tool: Tool | None, cancellation: Cancellation) -> Outcome:
    call = invocation.call
    if not (tool and tool.run):
        return Outcome(call, "failed", "The tool is not available any more, so this call was not run.")
    cause = None
    try:
        value, is_error, quotes = tool.run(invocation, cancellation)
        outcome = Outcome(call, "failed" if is_error else "done", value, quotes=quotes)
    except Unreachable as error:
        outcome = Outcome(call, "failed", cause := f"{error} The call was not run.")
    except Cancelled:
        raise
    except Exception as error:
        cause = _describe(error, tool)
        outcome = (
            Outcome(call, "failed", cause) if tool.idempotent else Outcome(call, "unknown", f"{cause} {_MAY_HAVE_RUN}")
        )
    metrics.tool_calls.labels(call.name, outcome.state).inc()
    (log.warning if cause else log.info)(
        "tool_call",
        session_id=invocation.session_id,
        turn=invocation.turn,
        tool=call.name,
        call_id=call.id,
        state=outcome.state,
        cause=cause,
    )
    return outcome


def _describe(error: Exception, tool: Tool) -> str:
    if isinstance(error, DeadlineExceeded):
        return f"The tool timed out: it did not answer within {tool.timeout_seconds:g} seconds."
    if isinstance(error, NoAnswer):
        return str(error)
    if isinstance(error, StorageUnavailable):  # a built-in tool's, which the database has logged already
        return error.message
    log.exception("tool_crashed", tool=tool.definition.name)
    return "The call met an unexpected error."


def _without_claims(output: object, claims: Mapping[str, object]) -> object:
    """A tool may quote what it was sent, as in an error about a token."""
    if not (secrets := [it for it in _texts_in(claims) if len(it) >= MIN_SECRET_CHARS]):
        return output
    pattern = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))

    def clean(value: object) -> object:
        if isinstance(value, dict):
            return {clean(name): clean(it) for name, it in value.items()}
        if isinstance(value, list):
            return list(map(clean, value))
        return pattern.sub("[hidden]", value) if isinstance(value, str) else value

    return clean(output)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for it in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(it)


def _with_sources_apart(outcome: Outcome, max_chars: int) -> Outcome:
    """If a result's `context` is a list of documents, they become sources, and the result keeps only their IDs."""
    call, state, output, *_ = outcome
    if state != "done" or not (isinstance(output, dict) and isinstance(output.get("context"), list)):
        return outcome
    try:
        documents = _DOCUMENTS.validate_python(output["context"])
    except ValidationError:
        return outcome
    share = max_chars // max(1, len(documents))
    sources = [replace(it, text=shortened(it.text, share)) for it in as_sources(documents, call.step, call.id)]
    return Outcome(call, state, output | {"context": [it.id for it in documents]}, sources)


def _storable(output: object, max_chars: int) -> object:
    """The output as it is, or else as text that is repaired and shortened."""
    if len(text := as_text(output)) <= max_chars:
        with suppress(ValueError):
            return require_storable_json(output)
    return repair_text(shortened(text, max_chars))
