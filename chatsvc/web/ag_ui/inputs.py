"""Reads what a run brings that is new: the user's last message, or answers to the calls of the last reply."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ag_ui import core as ag
from pydantic import ValidationError

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.parts import calls_of
from chatsvc.domain.requests import ExistingSession, TurnRequest
from chatsvc.domain.tools import Answers, Approval, CallerResult
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import Name, describe_errors
from chatsvc.web.adapter.files import RequestFiles
from chatsvc.web.adapter.requests import parse_messages, turn_request
from chatsvc.web.adapter.threads import approval_in, own_file_id
from chatsvc.web.ag_ui.messages import interrupt_id
from chatsvc.web.native.turn_inputs import Extras


class _Message(Extras):
    id: Name


def message_request(run: ag.RunAgentInput, message: ag.UserMessage) -> TurnRequest:
    """The request for a turn with this message, and the run's tools and context."""
    tools = [it.model_dump(include={"name", "description", "parameters"}, exclude_none=True) for it in run.tools or ()]
    context = [
        {"id": f"context-{number}", "text": f"{it.description}\n{it.value}"}
        for number, it in enumerate(run.context or (), 1)
    ]
    try:
        extras = _Message.model_validate({"id": message.id, "tools": tools, "context": context})
    except ValidationError as error:
        raise InvalidRequest(describe_errors(error)) from None
    sent = parse_messages("messages", [{"role": "user", "content": _content(message.content)}])
    request = turn_request("messages", sent, RequestFiles(), ExistingSession(run.thread_id), extras.to_overrides())
    return replace(request, sources=extras.to_sources(), message_id=message.id, if_busy="interrupt")


def answers_for(turn: Turn, run: ag.RunAgentInput) -> Answers:
    """The run's results and decisions for a turn's calls. The same ones again are a repeat, whatever the run's ID."""
    since_reply = takewhile(lambda it: it.role != "assistant", reversed(run.messages))
    outputs = {it.tool_call_id: it for it in since_reply if it.role == "tool"}
    entries, calls = {it.interrupt_id: it for it in run.resume or ()}, calls_of(turn.content)
    results = [_result(outputs[it.id]) for it in calls if it.by_caller and it.id in outputs]
    approvals = [_approval(it.id, entries[name]) for it in calls if (name := interrupt_id(turn, it)) in entries]
    return Answers(results, approvals, "ag-ui")


def _result(message: ag.ToolMessage) -> CallerResult:
    sent = {"role": "tool", "tool_call_id": message.tool_call_id, "content": _content(message.error or message.content)}
    return CallerResult(message.tool_call_id, parse_messages("messages", [sent])[0].text, bool(message.error))


def _approval(call_id: str, entry: ag.ResumeEntry) -> Approval:
    return Approval(call_id, False) if entry.status == "cancelled" else approval_in(call_id, entry.payload)


def _content(content: str | Sequence[Any]) -> object:
    """In the form that `parse_messages` reads."""
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: Any) -> dict[str, Any]:
    if part.type not in ("image", "document"):
        return dict(part.model_dump(include={"type", "text"}))
    source, name = part.source, part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    file_id = source.value if source.type == "file" else own_file_id(source.value) if source.type == "url" else None
    url = f"data:{source.mime_type};base64,{source.value}" if source.type == "data" else source.value
    return {"type": "file", "file_id": file_id, "url": url, "filename": name or part.type}
