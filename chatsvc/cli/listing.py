"""Formats the archive as text for a terminal."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, fields
from textwrap import indent
from typing import Any

from chatsvc.archive.importing import Report
from chatsvc.cli.common import printable
from chatsvc.domain.callers import ApiKey
from chatsvc.domain.knowledge import Collection, ListedArticle
from chatsvc.domain.paging import Page
from chatsvc.domain.parts import FilePart, Part, SourcePart, TextPart, ToolCall, ToolResult, as_text
from chatsvc.domain.replay import Totals
from chatsvc.domain.sessions import Erased, Session
from chatsvc.domain.text import title_from
from chatsvc.domain.turns import Turn
from chatsvc.domain.webhooks import Delivery
from chatsvc.memory.explanation import MEANINGS, Explanation
from chatsvc.models.remote.chat_api import chat_messages
from chatsvc.prompts.assembly import Prompt
from chatsvc.storage.archive.statistics import Statistics
from chatsvc.storage.ledger import UsageReport
from chatsvc.web.admin.schemas import ReplayItem

_TIME = "%Y-%m-%d %H:%M:%SZ"


def sessions(page: Page[Session]) -> str:
    """A table of sessions."""
    rows = [
        (
            it.id,
            it.user,
            it.profile,
            "deleted" if it.deleted_at else it.status,
            it.turn_count,
            f"{it.created_at:{_TIME}}",
            it.title,
        )
        for it in page.items
    ]
    return _table(("id", "user", "profile", "status", "turns", "created", "title"), rows) + _more(page.next_cursor)


def turns(page: Page[Turn]) -> str:
    """A table of turns."""
    rows = [
        (it.session_id, it.number, f"{it.created_at:{_TIME}}", ", ".join(_labels(it)), title_from(it.subject))
        for it in page.items
    ]
    return _table(("session", "turn", "created", "state", "message"), rows) + _more(page.next_cursor)


def api_keys(keys: Iterable[ApiKey]) -> str:
    """A table of API keys."""
    rows = [
        (
            it.name,
            " ".join(it.scopes) or None,
            it.user_header,
            f"{it.created_at:{_TIME}}",
            it.revoked_at and f"{it.revoked_at:{_TIME}}",
        )
        for it in keys
    ]
    return _table(("name", "scopes", "user header", "created", "revoked"), rows)


def collections(items: Iterable[Collection], profiles_with: Callable[[str], list[str]]) -> str:
    """A table of knowledge collections."""
    rows = [
        (it.name, it.documents, " ".join(profiles_with(it.name)) or None, f"{it.updated_at:{_TIME}}") for it in items
    ]
    return _table(("name", "documents", "profiles", "updated"), rows)


def articles(items: Iterable[ListedArticle]) -> str:
    """A table of a collection's documents."""
    rows = [(it.id, it.title, f"{it.updated_at:{_TIME}}", " ".join(it.warnings) or None) for it in items]
    return _table(("id", "title", "updated", "warnings"), rows)


def deliveries(page: Page[Delivery]) -> str:
    """A table of webhook deliveries."""
    rows = [(it.id, it.url, it.type, it.session_id, it.status, it.attempts, it.last_error) for it in page.items]
    return _table(("id", "url", "type", "session", "status", "attempts", "last error"), rows) + _more(page.next_cursor)


def transcript_entry(turn: Turn) -> str:
    """One turn in full."""
    usage = turn.usage
    facts = [
        *_labels(turn),
        f"{usage.prompt_tokens} tokens in ({usage.cached_tokens} cached), {usage.reply_tokens} out",
    ]
    if turn.first_token_ms is not None:
        facts.append(f"first token after {turn.first_token_ms} ms")
    error, comment = turn.error and turn.error.message, turn.feedback and turn.feedback.comment
    texts = [*((_heading(it), part(it)) for it in turn.parts), ("error", error), ("comment", comment)]
    body = "".join(f"{name}:\n{indent(text, '    ')}\n" for name, text in texts if isinstance(text, str) and text)
    return printable(f"# {turn.number}  {turn.created_at:{_TIME}}  {'; '.join(facts)}\n{body}")


def part(shown: Part) -> str:
    """What one part of a turn holds."""
    match shown:
        case FilePart():
            return f"{shown.name} ({shown.media_type}, {shown.file_id})"
        case SourcePart():
            return f"{shown.title} ({', '.join(filter(None, [shown.id, shown.url]))})"
        case ToolCall():
            return f"{shown.name} {as_text(shown.arguments)}"
        case TextPart() | ToolResult():
            return shown.text
    return ""


def prompt(sent: Prompt) -> str:
    """A prompt as it was sent, under its token count."""
    blocks = [("tool definition", as_text(asdict(tool))) for tool in sent.format.tools]
    for message in chat_messages(sent.messages, None):
        role, text = message.pop("role"), message.pop("content")
        blocks.append(
            (role, "\n".join(filter(None, [text, *(f"{name}: {as_text(it)}" for name, it in message.items())])))
        )
    messages = "\n".join(f"{name}:\n{indent(text, '    ')}" for name, text in blocks)
    return printable(f"# {sent.tokens} of {sent.budget} tokens\n{messages if sent.text is None else sent.text}")


def explanation(found: Explanation) -> str:
    """The verdict, and then each passage under its place."""
    lines = [MEANINGS[found.verdict]]
    lines += ["The summary has these words."] * found.in_summary + ["A saved memory has them."] * found.in_memories
    for it in found.items:
        heading = f"{it.place.replace('_', ' ')}: {it.side} of turn {it.turn} of {it.session_id}, {it.day}"
        if it.place == "outranked":
            heading += f"; words shared with the message: {', '.join(it.shared_words) or 'none'}"
        lines += ["", heading, indent(it.text, "    ")]
    return printable("\n".join(lines + ["", "There are more. A longer phrase finds fewer."] * found.has_more))


def stats(found: Statistics | UsageReport) -> str:
    """A table of statistics or of usage, with the total last."""
    names = [field.name for field in fields(found.total)][1:]
    return _table([found.by, *names], [*map(astuple, found.items), ("total", *astuple(found.total)[1:])])


def forecast(totals: Totals, uncached: float | None) -> str:
    """What the selected turns cost, and what they would cost."""
    notes = [f"Forecast for {totals.replayed} turns, if the replies stay as long as they were."]
    notes += [f"{totals.skipped} more are left out: they would be refused, or cannot be replayed."] * bool(
        totals.skipped
    )
    notes += [f"Without caching they would cost {_money(uncached)}."] * (uncached is not None)
    return f"{' '.join(notes)}\n{_sides(totals, 'forecast')}"


def replay_totals(totals: Totals) -> str:
    """What a replay has found."""
    lines = [
        f"Replayed {totals.replayed} of {totals.turns} turns, and skipped {totals.skipped}. {totals.changed} changed."
    ]
    lines += [f"Changes: {_counts(totals.changes)}."] * bool(totals.changes)
    verdicts = totals.model_labelled_verdicts
    lines += [f"Better, as model-labelled: {_counts(verdicts)}. Judging cost {_money(totals.judge_cost)}."] * bool(
        verdicts
    )
    lines += [f"Failed cases: {totals.failed_cases}."] * bool(totals.failed_cases)
    return "\n".join([*lines, _sides(totals, "candidate")])


def replay_item(item: ReplayItem) -> str:
    """A turn beside its replay, in a few lines."""
    lines = [f"{item.session_id} turn {item.turn}: {', '.join(item.changes) or 'no change'}", *item.failures]
    lines.append(f"  message    {_short(item.message)}")
    for name, side in (("original ", item.original), ("candidate", item.candidate)):
        done = [
            *(f"{it.name} {as_text(it.arguments)}" for it in side.tool_calls),
            side.error and side.error.message,
            side.reply,
        ]
        lines += (f"  {name}  {_short(it)}" for it in done if it)
    return printable("\n".join(lines))


def _sides(totals: Totals, other: str) -> str:
    rows = [
        (
            name,
            it.prompt_tokens,
            it.cached_tokens,
            it.reply_tokens,
            _money(it.cost),
            *(ms and round(ms) for ms in (it.mean_first_token_ms, it.mean_duration_ms)),
        )
        for name, it in (("original", totals.original), (other, totals.candidate))
    ]
    return _table(("", "prompt tokens", "cached", "reply tokens", "cost", "first token ms", "ms"), rows)


def _money(cost: float | None) -> str:
    return "no price" if cost is None else f"{cost:.4f}"


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 160 else f"{line[:159]}…"


def counts(erased: Erased) -> str:
    """The counts of an erasure, on one line."""
    return _counts(asdict(erased))


def import_counts(report: Report) -> str:
    """The counts of an import, on one line. Those that only some formats have are left out if they are 0."""
    usual = ("imported", "skipped", "refused", "turns", "system_messages_left_out")
    return _counts({name: count for name, count in asdict(report).items() if count or name in usual})


def _counts(by_name: Mapping[Any, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {count}" for name, count in by_name.items())


def _heading(shown: Part) -> str:
    match shown:
        case ToolCall():
            return (
                f"tool call {shown.id} ({shown.state}{f', decided by {shown.decided_by}' if shown.decided_by else ''})"
            )
        case ToolResult():
            return f"tool {'error' if shown.is_error else 'result'} {shown.id}"
        case TextPart(type="text"):
            return f"agent {shown.author}" if shown.author else shown.role
    return shown.type


def _labels(turn: Turn) -> list[str]:
    marks = [
        turn.status,
        turn.finish_reason == "length" and "cut off",
        turn.imported and "imported",
        turn.superseded_by and f"superseded by {turn.superseded_by}",
        turn.feedback and turn.feedback.rating and f"rated {turn.feedback.rating}",
    ]
    return [mark for mark in marks if isinstance(mark, str)]


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(head), *(["-" if it is None else " ".join(printable(str(it)).split()) for it in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _more(cursor: str | None) -> str:
    return f"\nThere are more: --cursor {cursor}" if cursor else ""
