"""Converts between a Turn and the columns of its row."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter

from chatsvc.concurrency import cooperatively
from chatsvc.domain.errors import Interrupted
from chatsvc.domain.parts import Content, calls_of, dump_content, files_of, load_content, with_outcomes_unknown
from chatsvc.domain.requests import TurnOptions
from chatsvc.domain.text import digest, without_spaces
from chatsvc.domain.turns import Failure, Feedback, Omitted, PastTurn, Step, Turn, Usage
from chatsvc.storage.search import index as search_index

WORKER_LOST = Interrupted("The worker that ran this turn stopped before the reply was finished.")
STEPS = TypeAdapter(tuple[Step, ...])
OPTIONS = TypeAdapter(TurnOptions)
OMITTED = TypeAdapter(Omitted)
ECHOES = TypeAdapter(dict[int, dict[str, Any]])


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
        "cache_write_tokens": turn.usage.cache_write_tokens,
        "omitted": dump_omitted(turn.omitted),
        "first_token_ms": turn.first_token_ms,
        "model": turn.model,
        "handed_over": turn.handed_over,
        "awaits_staff": turn.awaits_staff,
    }


def dump_options(options: TurnOptions | None) -> str | None:
    """The value of the column `options`."""
    return OPTIONS.dump_json(options).decode() if options else None


def dump_omitted(omitted: Omitted | None) -> str | None:
    """The value of the column `omitted`."""
    return OMITTED.dump_json(omitted, exclude_defaults=True).decode() if omitted else None


def dump_echoes(echoes: dict[int, dict[str, Any]] | None) -> str | None:
    """The value of the column `echoes`."""
    return ECHOES.dump_json(echoes).decode() if echoes else None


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
        echoes=ECHOES.validate_json(row.echoes) if row.echoes else {},
    )
    return turn.failed(WORKER_LOST) if row.expired else turn
