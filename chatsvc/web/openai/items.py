"""Converts a turn into OpenAI's items, and finds the parts that an item stands for.

The calls that the service runs itself have no items, because a client would try to run them too.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from pydantic_core import from_json

from chatsvc.domain.citations import citations_in
from chatsvc.domain.errors import NotFound, RequestTooLarge
from chatsvc.domain.parts import (
    Part,
    TextKind,
    TextPart,
    ToolCall,
    ToolResult,
    as_text,
    calls_of,
    files_of,
    outputs_of,
    sources_of,
)
from chatsvc.domain.turns import ALL_STEPS, Turn
from chatsvc.web.adapter.answers import Answer
from chatsvc.web.context import caller, service, view
from chatsvc.web.openai import ids
from chatsvc.web.openai.item_schemas import (
    FunctionCallItem,
    FunctionOutputItem,
    InputFile,
    InputImage,
    InputText,
    Item,
    ItemList,
    ItemStatus,
    MessageContent,
    MessageItem,
    OutputRefusal,
    OutputText,
    ReasoningItem,
    SummaryText,
    UrlCitation,
)


def items_of(turn: Turn) -> list[Item]:
    """All of a turn's items that the current request's caller may see."""
    return [*message_items(turn), *(item for item, _ in part_items(Answer.for_caller(turn).turn))]


def message_items(turn: Turn) -> list[Item]:
    """The item for the user's message, if the turn has one."""
    content: list[MessageContent] = [InputText(text=turn.message)] if turn.message else []
    for file in files_of(turn.content) if not turn.author else ():
        image = InputImage(file_id=file.file_id)
        content.append(image if file.is_image else InputFile(file_id=file.file_id, filename=file.name))
    return [MessageItem(id=ids.message_item_id(turn), role="user", content=content)] if content else []


def part_items(turn: Turn) -> Iterator[tuple[Item, Part]]:
    """The items that follow the user's message, each with its part."""
    earlier = Counter[tuple[TextKind, int]]()
    answered = {call.id for call in calls_of(turn.content) if call.by_caller} & outputs_of(turn.content).keys()
    for part in turn.content:
        if isinstance(part, TextPart):
            item_id = ids.text_item_id(turn, part.type, part.step, earlier[part.type, part.step])
            earlier[part.type, part.step] += 1
            yield text_item(turn, item_id, part, _text_status(turn, part)), part
        elif isinstance(part, ToolCall) and part.by_caller:
            yield call_item(turn, part), part
        elif isinstance(part, ToolResult) and part.id in answered:
            item_id = ids.call_item_id(turn, part.id, is_output=True)
            yield FunctionOutputItem(id=item_id, call_id=part.id, output=part.text), part


def stand_in_item(turn: Turn, step: int, status: ItemStatus = "completed") -> Item:
    """The message of an answer that has no text of its own. It has the turn's notice, if that stands in."""
    return text_item(turn, ids.text_item_id(turn, "text", step, 0), TextPart(turn.stand_in_reply or ""), status)


def text_item(turn: Turn, item_id: str, part: TextPart, status: ItemStatus) -> MessageItem | ReasoningItem:
    """The item for a text, a refusal or reasoning."""
    if part.type == "reasoning":
        return ReasoningItem(id=item_id, summary=[SummaryText(text=part.text)])
    text = OutputText(text=part.text, annotations=list(_annotations(turn, part.text)), parsed=_parsed(turn, part))
    content = text if part.type == "text" else OutputRefusal(refusal=part.text)
    return MessageItem(id=item_id, role="assistant", status=status, content=[content])


def _annotations(turn: Turn, text: str) -> Iterator[UrlCitation]:
    for source, start, end in citations_in(text, sources_of(turn.content)):
        url, title = source.url or f"source:{quote(source.id)}", source.title or source.id
        yield UrlCitation(url=url, title=title, start_index=start, end_index=end)


def _parsed(turn: Turn, part: TextPart) -> object:
    echo = turn.response_fields.get(max((step for step in turn.response_fields if step <= part.step), default=0), {})
    with suppress(ValueError):
        match echo:
            case {"text": {"format": {"type": "json_object"}}}:
                return from_json(part.text, allow_inf_nan=False)
    return None


def _text_status(turn: Turn, part: TextPart) -> ItemStatus:
    """Only a turn's last text can be unfinished."""
    if part is not turn.content[-1] or (turn.status == "completed" and turn.finish_reason in ("stop", None)):
        return "completed"
    return "in_progress" if turn.is_under_way else "incomplete"


def call_item(turn: Turn, call: ToolCall) -> FunctionCallItem:
    """The item for a call that the client runs."""
    item_id = ids.call_item_id(turn, call.id)
    return FunctionCallItem(id=item_id, call_id=call.id, name=call.name, arguments=as_text(call.arguments))


def item_list(items: list[Item], *, has_more: bool = False) -> ItemList:
    """A page of items."""
    first, last = (items[0].id, items[-1].id) if items else ("", "")
    return ItemList(data=items, first_id=first, last_id=last, has_more=has_more)


def without_item(turn: Turn, item_id: str) -> Turn:
    """What is left of a turn once this item is deleted. Raises NotFound.

    A call takes its output with it. The message takes all that has no item, such as the service's own tool calls.
    """
    is_message = any(item.id == item_id for item in message_items(turn))
    rest = turn.without_steps([0]) if is_message else _without_part(turn, item_id)
    if message_items(rest):
        return rest
    listed = {id(part) for _, part in part_items(Answer.for_caller(rest).turn)}
    rest = rest.with_content(tuple(part for part in rest.content if id(part) in listed))
    return rest if rest.content else rest.without_steps(ALL_STEPS)


def without_outputs(turn: Turn, call_ids: Collection[str]) -> Turn:
    """What is left of a turn without the outputs of these calls, which then await them again."""
    return turn.with_content(
        tuple(
            replace(part, state="awaiting_result") if isinstance(part, ToolCall) and part.id in call_ids else part
            for part in turn.content
            if not (isinstance(part, ToolResult) and part.id in call_ids)
        )
    )


def _without_part(turn: Turn, item_id: str) -> Turn:
    if not (part := next((part for item, part in part_items(turn) if item.id == item_id), None)):
        raise ids.no_such_item()
    # What the model's server wants back for this step may repeat the item, and so may reasoning that has no item.
    hidden = ("model_state",) if view().shows_reasoning(turn) else ("model_state", "reasoning")
    others = (it for it in turn.content if not (it is part or (it.type in hidden and it.step == part.step)))
    rest = turn.with_content(tuple(others))
    return without_outputs(rest, [part.id]) if isinstance(part, ToolCall | ToolResult) else rest


def with_references_resolved(items: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Put the caller's stored item in place of each `item_reference`. Raises NotFound."""
    known: dict[str, Item] = {}
    room = service().settings.limits.request_bytes
    for item in items:
        if item.get("type") != "item_reference" and (item.get("type") or item.keys() - {"id", "type"}):
            yield item
            continue
        try:
            if (item_id := str(item.get("id"))) not in known:
                turn = view().turn(service().turns.get(caller(), *ids.parse_item_id(item_id)))
                stand_ins = [stand_in_item(turn, step) for step in range(1, len(turn.steps) + 2)]
                known |= {it.id: it for it in (*stand_ins, *items_of(turn))}
            found = known[item_id]
        except (NotFound, KeyError):
            raise NotFound(f"item_reference: there is no item with the ID {item_id[:100]!r}.") from None
        if (room := room - len(found.model_dump_json())) < 0:
            raise RequestTooLarge("item_reference: together, the items are larger than a request's body may be.")
        yield found.model_dump()
