"""Writes stored turns as AG-UI's messages. A stream gives each message the ID that it has here."""

from collections.abc import Iterator

from ag_ui import core as ag
from flask import url_for

from chatsvc.domain.parts import FilePart, TextPart, ToolCall, ToolResult, as_text, calls_of, files_of, reply_of
from chatsvc.domain.turns import Turn
from chatsvc.web.adapter.answers import error_text
from chatsvc.web.adapter.threads import message_id, reply_id

_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


def step_id(turn: Turn, step: int) -> str:
    """The ID of the assistant's message that has a step's text and calls."""
    return f"{reply_id(turn)}-{step}"


def reasoning_id(turn: Turn, step: int) -> str:
    """The ID of the message that has a step's reasoning."""
    return f"{step_id(turn, step)}-reasoning"


def interrupt_id(turn: Turn, call: ToolCall) -> str:
    """The ID of the request to approve a call."""
    return f"{reply_id(turn)}-approve-{call.id}"


def tool_message(turn: Turn, result: ToolResult) -> ag.ToolMessage:
    """A private result is empty."""
    error = error_text(result) if result.is_error else None
    content = error or ("" if result.output is None else result.text)
    return ag.ToolMessage(
        id=f"{reply_id(turn)}-result-{result.id}", tool_call_id=result.id, content=content, error=error
    )


def interrupts(turn: Turn) -> list[ag.Interrupt]:
    """The turn's open requests to the user. Those to staff hold nobody up."""
    return [
        ag.Interrupt(
            id=interrupt_id(turn, call),
            reason="tool_call",
            message=as_text(call.title or call.name),
            tool_call_id=call.id,
            response_schema=_DECISION,
        )
        for call in turn.open_requests
        if call.approver == "user"
    ]


def messages_of(turn: Turn) -> Iterator[ag.Message]:
    """The messages of a turn. A reply that is under way comes by its stream."""
    files = [_file_part(it) for it in files_of(turn.content) if it.role == "user"]
    if files or turn.message:
        texts = [ag.TextPart(text=turn.message)] if turn.message else []
        yield ag.UserMessage(id=message_id(turn), content=[*texts, *files] if files else turn.message)
    if not turn.is_under_way:
        for step in sorted({1, *(part.step for part in turn.content if part.step)}):
            yield from _step_messages(turn, step)


def _step_messages(turn: Turn, step: int) -> Iterator[ag.Message]:
    parts = [part for part in turn.content if part.step == step]
    if reasoning := "".join(it.text for it in parts if isinstance(it, TextPart) and it.type == "reasoning"):
        yield ag.ReasoningMessage(id=reasoning_id(turn, step), content=reasoning)
    calls = [
        ag.ToolCall(id=it.id, function=ag.FunctionCall(name=it.name, arguments=as_text(it.arguments)))
        for it in calls_of(parts)
        if not it.asked_in  # the client has it from the turn that made it
    ]
    links = [f"[{it.name}]({_address(it)})" for it in files_of(turn.content) if it.role == "agent"]
    text = "\n\n".join(filter(None, [reply_of(parts), *((turn.stand_in_reply, *links) if step == 1 else ())]))
    if text or calls:
        yield ag.AssistantMessage(
            id=step_id(turn, step), name=turn.author, content=text or None, tool_calls=calls or None
        )
    yield from (tool_message(turn, it) for it in parts if isinstance(it, ToolResult))


def _file_part(file: FilePart) -> ag.ImagePart | ag.DocumentPart:
    source = ag.UrlSource(value=_address(file), mime_type=file.media_type)
    return (ag.ImagePart if file.is_image else ag.DocumentPart)(source=source, metadata={"filename": file.name})


def _address(file: FilePart) -> str:
    return url_for("files.download_file", file_id=file.file_id)
