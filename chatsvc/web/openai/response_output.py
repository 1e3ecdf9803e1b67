"""Writes an answer as OpenAI's response, whole or as events."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from chatsvc.domain.parts import TextKind, TextPart, ToolCall
from chatsvc.domain.turns import Turn
from chatsvc.turns.stream import TurnHandle
from chatsvc.web import sse
from chatsvc.web.adapter.answers import Answer
from chatsvc.web.adapter.streams import StreamAdapter
from chatsvc.web.context import service
from chatsvc.web.openai import ids
from chatsvc.web.openai.item_schemas import Item, ItemStatus, ResponseError, ResponseObject, ResponseUsage
from chatsvc.web.openai.items import call_item, part_items, stand_in_item, text_item

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_STATUSES = {"running": "in_progress", "waiting": "incomplete"}


class _TextEvents(NamedTuple):
    """What the events of one kind of text are called, and their fields."""

    list_field: str  # of the item
    index_field: str
    part_event: str
    text_event: str
    text_field: str


_TEXT_EVENTS: dict[TextKind, _TextEvents] = {
    "text": _TextEvents("content", "content_index", "content_part", "output_text", "text"),
    "refusal": _TextEvents("content", "content_index", "content_part", "refusal", "refusal"),
    "reasoning": _TextEvents("summary", "summary_index", "reasoning_summary_part", "reasoning_summary_text", "text"),
}


def default_temperature(turn: Turn) -> float:
    """The temperature to report for a request that gave none."""
    profile = service().profiles.get(turn.profile)
    return profile.settings.temperature if profile else 1


def response_object(answer: Answer, temperature: float) -> ResponseObject:
    """The response for an answer. `temperature` is reported unless its request gave one."""
    turn, cut_by = answer.turn, _INCOMPLETE.get(answer.finish_reason or "")
    echo = turn.response_fields.get(answer.first_step, {})
    status = "incomplete" if cut_by else _STATUSES.get(turn.status, turn.status)
    status = "completed" if answer.calls and not answer.error else status
    usage = ResponseUsage(
        input_tokens=answer.usage.prompt_tokens,
        input_tokens_details={
            "cached_tokens": answer.usage.cached_tokens,
            "cache_write_tokens": answer.usage.cache_write_tokens,
        },
        output_tokens=answer.usage.reply_tokens,
        output_tokens_details={"reasoning_tokens": answer.usage.reasoning_tokens},
        total_tokens=answer.usage.total,
    )
    own = {
        "id": f"resp_{ids.answer_name(answer)}",
        "created_at": int(turn.created_at.timestamp()),
        "completed_at": int((turn.finished_at or turn.created_at).timestamp()) if status == "completed" else None,
        "model": turn.profile,
        "conversation": {"id": turn.session_id} if echo.get("store", True) else None,
        "status": status,
        "incomplete_details": cut_by and {"reason": cut_by},
        "error": answer.error and ResponseError(message=answer.error.message),
        "notice": answer.notice,
        "omitted": answer.omitted,
        "output": _output(answer),
        "usage": None if status in ("queued", "in_progress") else usage,
    }
    return ResponseObject.model_validate({"temperature": temperature} | echo | own)


def _output(answer: Answer) -> list[Item]:
    """A reply that is empty is still a message, since clients look for one."""
    steps = {part.step for part in answer.content}
    items = [item for item, part in part_items(answer.turn) if part.step in steps and part.type != "tool_result"]
    if answer.stand_in_reply or (answer.turn.status == "completed" and all(item.type == "reasoning" for item in items)):
        status: ItemStatus = "completed" if answer.finish_reason in ("stop", None) else "incomplete"
        items.append(stand_in_item(answer.turn, answer.first_step, status))
    return items


class ResponseEvents(StreamAdapter):
    """Writes `ResponseEvent`s. Each text is an item with one part."""

    def __init__(self, handle: TurnHandle, first_step: int) -> None:
        super().__init__(handle, first_step)
        self._temperature = default_temperature(handle.turn)
        self._sequence = count()
        self._earlier = Counter[tuple[TextKind, int]]()
        self._item_count = 0
        self._place: dict[str, Any] = {}  # which item and part the open text is

    def start(self, turn: Turn) -> Iterator[str]:
        """See `StreamAdapter`, as for the other methods."""
        response = response_object(Answer(turn, self.first_step), self._temperature).model_dump()
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def text_start(self, part: TextPart) -> Iterator[str]:
        """Adds an item, and then its part."""
        names, item_id = _TEXT_EVENTS[part.type], self._next_id(part)
        item = text_item(self.turn, item_id, replace(part, text=""), "in_progress").model_dump()
        self._place = {"item_id": item_id, "output_index": self._item_count, names.index_field: 0}
        yield self._event("output_item.added", output_index=self._item_count, item=item | {names.list_field: []})
        yield self._event(f"{names.part_event}.added", **self._place, part=item[names.list_field][0])

    def text_delta(self, part: TextPart, text: str) -> Iterator[str]:
        """Extends the open part."""
        name = f"{_TEXT_EVENTS[part.type].text_event}.delta"
        yield self._event(name, **self._place, delta=text, **_logprobs(part))

    def text_end(self, part: TextPart, whole: str, ended: Turn | None) -> Iterator[str]:
        """Completes the open part and its item."""
        names = _TEXT_EVENTS[part.type]
        is_cut_off = ended and (ended.status != "completed" or ended.finish_reason not in ("stop", None))
        status: ItemStatus = "incomplete" if is_cut_off else "completed"
        with_sources = replace(self.turn, content=tuple(self.sources))
        fields = text_item(with_sources, self._place["item_id"], replace(part, text=whole), status).model_dump()
        for index, it in enumerate(fields[names.list_field][0].get("annotations", ())):
            yield self._event("output_text.annotation.added", **self._place, annotation_index=index, annotation=it)
        yield self._event(f"{names.text_event}.done", **self._place, **{names.text_field: whole}, **_logprobs(part))
        yield self._event(f"{names.part_event}.done", **self._place, part=fields[names.list_field][0])
        yield self._item_done(fields)

    def call(self, call: ToolCall) -> Iterator[str]:
        """A call is checked before it is sent, so its arguments come in one piece."""
        if not call.by_caller:
            return
        item = call_item(self.turn, call).model_dump()
        place = {"item_id": item["id"], "output_index": self._item_count}
        begun = item | {"status": "in_progress", "arguments": ""}
        yield self._event("output_item.added", output_index=self._item_count, item=begun)
        yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
        yield self._event("function_call_arguments.done", **place, name=call.name, arguments=item["arguments"])
        yield self._item_done(item)

    def finish(self, turn: Turn) -> Iterator[str]:
        """The protocol has no event for a cancelled response, so that ends as an incomplete one does."""
        response = response_object(Answer(turn, self.first_step), self._temperature)
        if len(response.output) > self._item_count:
            yield from self.text_start(empty := TextPart("", step=self.first_step))
            yield from self.text_end(empty, "", turn)
        name = "incomplete" if response.status == "cancelled" else response.status
        yield self._event(name, response=response.model_dump())

    def _next_id(self, part: TextPart) -> str:
        self._earlier[part.type, part.step] += 1
        return ids.text_item_id(self.turn, part.type, part.step, self._earlier[part.type, part.step] - 1)

    def _item_done(self, item: dict[str, Any]) -> str:
        self._item_count += 1
        return self._event("output_item.done", output_index=self._item_count - 1, item=item)

    def _event(self, name: str, /, **fields: Any) -> str:
        kind = f"response.{name}"
        return sse.event({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)


def _logprobs(part: TextPart) -> dict[str, Any]:
    return {"logprobs": []} if part.type == "text" else {}
