"""Writes stored turns as the AI SDK's messages, and reads the tool outputs and approvals in those that it sends."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

from flask import url_for
from pydantic import ConfigDict

from chatsvc.domain.citations import citations_in
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.parts import FilePart, Part, SourcePart, TextPart, ToolCall, ToolResult, files_of, sources_of
from chatsvc.domain.text import require_storable_json
from chatsvc.domain.tools import Answers, CallerResult
from chatsvc.domain.turns import Turn
from chatsvc.web.adapter.answers import error_text
from chatsvc.web.adapter.threads import approval_in, message_id, own_file_id, reply_id
from chatsvc.web.native.schema import Schema


class UIPart(Schema):
    """A part of one of the SDK's messages. The SDK's own `UIMessagePart` has its other fields."""

    model_config = ConfigDict(extra="allow")

    type: str


class StoredUIMessage(Schema):
    """One side of a turn, as the SDK's `UIMessage`."""

    id: str
    role: Literal["user", "assistant"]
    parts: list[UIPart]
    metadata: dict[Literal["turn", "author"], int | str]


def ui_messages(turn: Turn) -> Iterator[StoredUIMessage]:
    """The user's message and the assistant's, as far as the turn has them. A reply under way comes by its stream."""
    sides: list[tuple[str, Literal["user", "assistant"], list[dict[str, Any]]]] = [
        (message_id(turn), "user", list(_user_parts(turn))),
        (reply_id(turn), "assistant", [] if turn.is_under_way else list(_assistant_parts(turn))),
    ]
    for its_id, role, parts in sides:
        if parts:
            shown = list(map(UIPart.model_validate, parts))
            message = StoredUIMessage(id=its_id, role=role, parts=shown, metadata={"turn": turn.number})
            if turn.author:
                message.metadata["author"] = turn.author
            yield message


def newly_cited(text: TextPart, sources: Sequence[SourcePart], cited: set[str]) -> Iterator[dict[str, Any]]:
    """The sources that a text cites, as parts or chunks, unless they are in `cited`. They are added to that."""
    for source, *_ in citations_in(text.text if text.type == "text" else "", sources):
        if source.id not in cited:
            cited.add(source.id)
            yield _source_part(source)


def _source_part(source: SourcePart) -> dict[str, Any]:
    kind = (
        {"type": "source-url", "url": source.url}
        if source.url
        else {"type": "source-document", "mediaType": "text/plain"}
    )
    return kind | {"sourceId": source.id, "title": source.title}


def call_fields(call: ToolCall) -> dict[str, Any]:
    """What the parts and chunks of a call have in common. The SDK leaves one that is `providerExecuted` alone."""
    return {"toolCallId": call.id, "providerExecuted": not call.by_caller}


def call_title(call: ToolCall) -> dict[str, Any]:
    """The title of its tool, if that has one."""
    return {"title": call.title} if call.title else {}


def with_own_files_by_id(parts: object) -> object:
    """A reloaded message names its files by their addresses here. Those become IDs again, when it is sent back.

    Parts of a `data-` type are for the frontend alone, and are left out.
    """
    if not isinstance(parts, list):
        return parts
    parts = [it for it in parts if not (isinstance(it, dict) and str(it.get("type")).startswith("data-"))]
    found = (isinstance(part, dict) and own_file_id(part.get("url")) for part in parts)
    return [{"type": "file", "file_id": ours} if ours else part for part, ours in zip(parts, found, strict=True)]


def new_answers(parts: Sequence[Mapping[str, Any]], calls: Sequence[ToolCall], idempotency_key: str | None) -> Answers:
    """The SDK sends the whole message back, so only its answers to the calls that await one are new.

    If it has none of those, it repeats or contradicts its answers to the last step that it answered.
    """
    steps = [list(step) for _, step in groupby(calls, lambda call: call.step)]
    for candidates in ([call for call in calls if call.is_awaiting], *reversed(steps)):
        answers = _answers_in(parts, candidates, idempotency_key)
        if answers.results or answers.approvals:
            break
    return answers


def _answers_in(parts: Sequence[Mapping[str, Any]], calls: Sequence[ToolCall], idempotency_key: str | None) -> Answers:
    by_id = {str(part.get("toolCallId")): part for part in parts}
    results, approvals = [], []
    for call, part in ((call, by_id[call.id]) for call in calls if call.id in by_id):
        state, approval = part.get("state"), part.get("approval")
        if call.by_caller and state in ("output-available", "output-error"):
            is_error = state == "output-error"
            results.append(CallerResult(call.id, _storable(part.get("errorText" if is_error else "output")), is_error))
        elif not call.by_caller and state == "approval-responded" and isinstance(approval, dict):
            approvals.append(approval_in(call.id, approval))
    return Answers(results, approvals, idempotency_key)


def _storable(output: object) -> object:
    try:
        return require_storable_json(output)
    except ValueError as error:
        raise InvalidRequest(f"messages: a tool's output {error}.") from None


def _user_parts(turn: Turn) -> Iterator[dict[str, Any]]:
    yield from (_file_part(it) for it in files_of(turn.content) if it.role == "user")
    if turn.message:
        yield {"type": "text", "text": turn.message}


def _file_part(file: FilePart) -> dict[str, Any]:
    url = url_for("files.download_file", file_id=file.file_id)
    return {"type": "file", "mediaType": file.media_type, "filename": file.name, "url": url}


def _assistant_parts(turn: Turn) -> Iterator[dict[str, Any]]:
    sources, cited = sources_of(turn.content), set[str]()
    results = {part.id: part for part in turn.content if isinstance(part, ToolResult)}
    yield from (_file_part(it) for it in files_of(turn.content) if it.role == "agent")
    for _, step in groupby((part for part in turn.parts if part.step), lambda part: part.step):
        if turn.used_tools:
            yield {"type": "step-start"}
        for part in step:
            yield from filter(None, [_step_part(part, results)])
            yield from newly_cited(part, sources, cited) if isinstance(part, TextPart) else ()
    if turn.stand_in_reply:
        yield {"type": "text", "text": turn.stand_in_reply}


def _step_part(part: Part, results: Mapping[str, ToolResult]) -> dict[str, Any] | None:
    if isinstance(part, TextPart):
        return {"type": "reasoning" if part.type == "reasoning" else "text", "text": part.text}
    if not isinstance(part, ToolCall):
        return None
    call = {"type": f"tool-{part.name}", "input": part.arguments, **call_fields(part), **call_title(part)}
    if part.state == "awaiting_approval" and part.approver != "agent":
        return call | {"state": "approval-requested", "approval": {"id": part.id}}
    if part.state == "denied":
        return call | {"state": "output-denied", "approval": {"id": part.id, "approved": False}}
    if part.settled_in:
        return call | {"state": "output-available", "output": {"state": part.state, "turn": part.settled_in}}
    if not (result := results.get(part.id)):
        return call | {"state": "input-available"}
    if result.is_error:
        return call | {"state": "output-error", "errorText": error_text(result)}
    return call | {"state": "output-available", "output": result.output}
