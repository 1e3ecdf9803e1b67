"""Converts between a Turn and the columns of its row."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from chatsvc.concurrency import cooperatively
from chatsvc.domain.approvals import open_requests
from chatsvc.domain.errors import Interrupted
from chatsvc.domain.lifecycle import TurnStatus
from chatsvc.domain.parts import (
    Content,
    Part,
    SourcePart,
    ToolResult,
    calls_of,
    dump_content,
    files_of,
    load_content,
    with_outcomes_unknown,
)
from chatsvc.domain.requests import OPTIONS, TurnOptions
from chatsvc.domain.text import digest, without_spaces
from chatsvc.domain.turns import Failure, Feedback, Omitted, PastTurn, Step, Turn, Usage
from chatsvc.storage.search import index as search_index
from chatsvc.storage.sql.schema import Lines, turns
from chatsvc.storage.sql.schema import large_parts as large

WORKER_LOST = Interrupted("The worker that ran this turn stopped before the reply was finished.")
STEPS = TypeAdapter(tuple[Step, ...])
OMITTED = TypeAdapter(Omitted)
RESPONSE_FIELDS = TypeAdapter(dict[int, dict[str, Any]])


# The columns that a transition sets from the turn alone.
STATE_COLUMNS = (
    *("reply", "parts", "steps", "omitted", "first_token_ms", "model", "profile_version", "handed_over", "echoes"),
    *("status", "finish_reason", "error_code", "error_message", "withdrawn", "finished_at", "worker", "attempt"),
    *("opening", "message_stays", "awaits_staff", "requests_expire_at", *(it.name for it in fields(Usage))),
)
LARGE_PART_CHARS = 2000
# It has the turn's rows of `large_parts` as lines, each a position and a part.
LARGE_PARTS = sa.case(
    (
        turns.c.used_tools & turns.c.finished_at.is_(None),
        sa.select(Lines(sa.cast(large.c.position, sa.Text) + sa.literal_column("' '") + large.c.part))
        .where(large.c.session_key == turns.c.session_key, large.c.number == turns.c.number)
        .scalar_subquery(),
    )
).label("large_parts")


def state_columns(turn: Turn) -> dict[str, Any]:
    """The values of `STATE_COLUMNS`. A turn with one step and only text needs no JSON."""
    return {
        **vars(turn.usage),
        "reply": turn.reply,
        "parts": dump_parts(turn.content, apart=keeps_parts_apart(turn)),
        "steps": STEPS.dump_json(turn.steps).decode() if turn.used_tools else None,
        "omitted": dump_omitted(turn.omitted),
        "first_token_ms": turn.first_token_ms,
        "model": turn.model,
        "profile_version": turn.profile_version,
        "handed_over": turn.handed_over,
        **request_columns(turn.status, turn.content),
        "echoes": dump_response_fields(turn.response_fields),
        "status": turn.status,
        "finish_reason": turn.finish_reason,
        "error_code": turn.error and turn.error.code,
        "error_message": turn.error and turn.error.message,
        "withdrawn": turn.withdrawn,
        "finished_at": turn.finished_at,
        "worker": turn.worker_id if turn.status == "running" else None,
        "attempt": turn.attempt,
        "opening": turn.opening,
        "message_stays": turn.message_stays,
    }


def request_columns(status: TurnStatus, content: Content) -> dict[str, Any]:
    """The columns by which a turn's open requests for approval are found."""
    requests = open_requests(status, content)
    return {
        "awaits_staff": any(it.approver == "agent" for it in requests),
        "requests_expire_at": min((it.expires_at.timestamp() for it in requests if it.expires_at), default=None),
    }


def keeps_parts_apart(turn: Turn) -> bool:
    """Whether its large parts are in `large_parts`, with only their outlines in its own row."""
    return turn.status in ("running", "waiting") and turn.used_tools


def large_parts(content: Content, first: int = 0) -> dict[int, str]:
    """The large parts from this position on, as JSON by their positions. Such parts never change."""
    return {index: dump_content((it,)) or "" for index, it in enumerate(content[first:], first) if _is_large(it)}


def dump_parts(content: Content, *, apart: bool) -> str | None:
    """The value of the column `parts`."""
    return dump_content(tuple(map(_outline, content)) if apart else content)


def load_parts(row: Any) -> Content:
    """The parts of a row that was selected with `LARGE_PARTS`."""
    content = list(load_content(row.parts, row.reply))
    for line in row.large_parts.split("\n") if row.large_parts else ():
        position, _, part = line.partition(" ")
        [content[int(position)]] = load_content(part, "")
    return tuple(content)


def _is_large(part: Part) -> bool:
    return isinstance(part, ToolResult | SourcePart) and bool(part.step) and len(part.text) > LARGE_PART_CHARS


def _outline(part: Part) -> Part:
    if isinstance(part, ToolResult | SourcePart) and _is_large(part):
        return replace(part, output=None) if isinstance(part, ToolResult) else replace(part, text="")
    return part


def dump_options(options: TurnOptions | None) -> str | None:
    """The value of the column `options`."""
    return OPTIONS.dump_json(options).decode() if options else None


def dump_omitted(omitted: Omitted | None) -> str | None:
    """The value of the column `omitted`."""
    return OMITTED.dump_json(omitted, exclude_defaults=True).decode() if omitted else None


def dump_response_fields(by_step: dict[int, dict[str, Any]] | None) -> str | None:
    """The value of the column `echoes`."""
    return RESPONSE_FIELDS.dump_json(by_step).decode() if by_step else None


def recognition_columns(message: str, reply: str, content: Content) -> dict[str, Any]:
    """The columns by which a turn is found when a client sends it again."""
    return {
        "text_digest": _text_digest(message, reply, content),
        "first_call_id": next((call.id for call in calls_of(content) if call.by_caller), None),
    }


def history_digest(turns: Iterable[PastTurn], before: int = 0) -> int:
    """The column `history_digest` of the turn that follows these. `before` is that of the first of them."""
    for turn in cooperatively(turns):
        before = _as_number(f"{before} {_text_digest(turn.message, turn.reply, turn.content)}")
    return before


def _text_digest(message: str, reply: str, content: Content) -> int:
    return _as_number("\0".join([message.strip(), without_spaces(reply), *(it.file_id for it in files_of(content))]))


def _as_number(text: str) -> int:
    return int(digest(text)[:13], 16)  # few enough digits for every reader of JSON


def analyse_row(row: Mapping[str, Any]) -> search_index.Analysis:
    """Analyse a row of `turns` for the index."""
    return search_index.analyse_turn(row["message"], row["reply"], load_content(row["parts"], ""))


def turn_from_row(row: Any) -> Turn:
    """Build a Turn from a row of `SELECT_TURNS`. One whose lease has expired reads as failed."""
    usage = Usage(row.prompt_tokens, row.reply_tokens, row.cached_tokens, row.reasoning_tokens, row.cache_write_tokens)
    only_step = (Step(row.finish_reason, usage),) if row.finish_reason or usage.total else ()
    content = load_parts(row)
    if row.expired or row.status != "running":
        content = with_outcomes_unknown(content)
    turn = Turn(
        session_id=row.session_id,
        number=row.number,
        user=row.user_id,
        profile=row.profile,
        message=row.message,
        reply=row.reply,
        status=row.status,
        finish_reason=row.finish_reason,
        error=Failure(row.error_code, row.error_message) if row.error_code else None,
        model=row.model,
        profile_version=row.profile_version,
        feedback=Feedback(row.rating, row.comment) if row.rating or row.comment else None,
        imported=row.imported,
        opening=row.opening,
        replaces=row.replaces,
        withdraw_if_unanswered=row.withdrawn,
        superseded_by=row.superseded_by,
        usage=usage,
        omitted=OMITTED.validate_json(row.omitted) if row.omitted else None,
        first_token_ms=row.first_token_ms,
        created_at=row.created_at,
        finished_at=row.finished_at,
        message_id=row.message_id,
        worker_id=row.worker,
        content=content,
        steps=STEPS.validate_json(row.steps) if row.steps else only_step,
        revision=row.revision,
        attempt=row.attempt,
        cancel_requested=row.cancel_requested,
        handed_over=row.handed_over,
        message_stays=row.message_stays,
        response_fields=RESPONSE_FIELDS.validate_json(row.echoes) if row.echoes else {},
    )
    return turn.failed(WORKER_LOST) if row.expired else turn
