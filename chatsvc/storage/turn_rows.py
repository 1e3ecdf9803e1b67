"""Converts between a Turn and the columns of its row."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from chatsvc.domain.errors import Interrupted
from chatsvc.domain.parts import dump_content, load_content, with_outcomes_unknown
from chatsvc.domain.requests import TurnOptions
from chatsvc.domain.turns import Failure, Feedback, Step, Turn, Usage
from chatsvc.storage.search import index as search_index

WORKER_LOST = Interrupted("The worker that ran this turn stopped before the reply was finished.")
STEPS = TypeAdapter(tuple[Step, ...])
OPTIONS = TypeAdapter(TurnOptions)


def progress_columns(turn: Turn) -> dict[str, Any]:
    """The columns that change as a turn takes its steps. A turn with one step and only text needs no JSON."""
    return {
        "reply": turn.reply,
        "parts": dump_content(turn.content),
        "steps": STEPS.dump_json(turn.steps).decode() if turn.used_tools else None,
        "used_tools": turn.used_tools,
        "prompt_tokens": turn.usage.prompt_tokens,
        "reply_tokens": turn.usage.reply_tokens,
        "cached_tokens": turn.usage.cached_tokens,
        "reasoning_tokens": turn.usage.reasoning_tokens,
        "first_token_ms": turn.first_token_ms,
    }


def dump_options(options: TurnOptions | None) -> str | None:
    """The value of the column `options`."""
    return OPTIONS.dump_json(options).decode() if options else None


def row_terms(row: Mapping[str, Any]) -> str:
    """The search terms of a row of `turns`."""
    return search_index.turn_terms(row["message"], row["reply"], load_content(row["parts"], ""))


def turn_from_row(row: Any) -> Turn:
    """Build a Turn from a row of `SELECT_TURNS`. One whose lease has expired reads as failed."""
    usage = Usage(row.prompt_tokens, row.reply_tokens, row.cached_tokens, row.reasoning_tokens)
    only_step = (Step(row.finish_reason, usage),) if row.finish_reason or usage.total else ()
    content = load_content(row.parts, row.reply)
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
        feedback=Feedback(row.rating, row.comment) if row.rating or row.comment else None,
        imported=row.imported,
        opening=row.opening,
        replaces=row.replaces,
        withdraw_if_unanswered=row.withdrawn,
        superseded_by=row.superseded_by,
        usage=usage,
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
    )
    return turn.failed(WORKER_LOST) if row.expired else turn
