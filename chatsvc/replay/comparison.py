"""Compares a turn with its replay, checks a case's expectations, and adds results up."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from chatsvc.domain.parts import calls_of
from chatsvc.domain.replay import Change, Expectations, Result, Totals
from chatsvc.domain.sessions import HAND_OVER
from chatsvc.domain.turns import Failure, Turn, Usage
from chatsvc.storage.replays import ReplayedTurn
from chatsvc.storage.search.words import all_words
from chatsvc.turns.generation import MISSED_SCHEMA

# Results are listed by the sum of these. A reply that has no word in common with the original adds `reply` in full.
WEIGHTS: dict[Change, int] = {"failed": 800, "schema": 800, "hand_over": 600, "tools": 400, "arguments": 300}
WEIGHTS |= {"cut_off": 200, "citations": 150, "reply": 100}
WEIGHT_OF_FAILED_CASE = 5000


@dataclass(frozen=True)
class Call:
    """A tool call, without what differs between any two."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Side:
    """What a turn did, or what its replay did."""

    reply: str
    tool_calls: list[Call]
    citations: list[str]
    handed_over: bool
    cut_off: bool
    error: Failure | None
    usage: Usage
    cost: float | None
    first_token_ms: int | None
    duration_ms: int | None  # an original that used tools has none, since it would count their time

    @classmethod
    def original(cls, turn: Turn, result: Result) -> "Side":
        """The stored turn."""
        is_timed = turn.finished_at and turn.model and not turn.used_tools
        took = (
            round(1000 * (turn.finished_at - turn.created_at).total_seconds())
            if turn.finished_at and is_timed
            else None
        )
        return cls._of(turn, result.original_cost, took)

    @classmethod
    def candidate(cls, turn: Turn, result: Result) -> "Side":
        """Its replay."""
        own = {name: getattr(result, name) for name in ("finish_reason", "error", "usage", "first_token_ms")}
        return cls._of(replace(turn.with_content(result.content), **own), result.cost, result.duration_ms)

    @classmethod
    def _of(cls, turn: Turn, cost: float | None, duration_ms: int | None) -> "Side":
        calls = [Call(it.name, it.arguments) for it in calls_of(turn.content)]
        hands_over, cited = any(it.name == HAND_OVER for it in calls), [it.id for it in turn.cited_sources]
        is_cut_off = turn.finish_reason == "length"
        return cls(
            turn.reply,
            calls,
            cited,
            hands_over,
            is_cut_off,
            turn.error,
            turn.usage,
            cost,
            turn.first_token_ms,
            duration_ms,
        )

    @property
    def broke_schema(self) -> bool:
        """Whether it failed for that reason."""
        return bool(self.error and self.error.message.startswith(MISSED_SCHEMA))


def changes_between(before: Side, after: Side, *, ended_early: bool) -> Iterator[Change]:
    """What a replay that ended early or failed did not get to is no difference."""
    if before.broke_schema != after.broke_schema:
        yield "schema"
    elif bool(before.error) != bool(after.error):
        yield "failed"
    if after.error:
        return
    if before.handed_over != after.handed_over and (after.handed_over or not ended_early):
        yield "hand_over"
    old, new = (
        Counter((it.name, json.dumps(it.arguments, sort_keys=True)) for it in side.tool_calls)
        for side in (before, after)
    )
    added, dropped = (Counter(name for name, _ in calls.elements()) for calls in (new - old, old - new))
    if added - dropped or (dropped - added and not ended_early):
        yield "tools"
    if added & dropped:
        yield "arguments"
    if not ended_early:
        differs: dict[Change, bool] = {
            "cut_off": before.cut_off != after.cut_off,
            "citations": set(before.citations) != set(after.citations),
            "reply": before.reply.split() != after.reply.split(),
        }
        yield from filter(differs.get, differs)


def size_of(before: Side, after: Side, result: Result) -> int:
    """How large the change is, for ordering."""
    old, new = (Counter(all_words(it.reply)) for it in (before, after))
    unshared = 1 - (old & new).total() / max(1, (old | new).total())
    weights = (max(1, round(WEIGHTS[it] * unshared)) if it == "reply" else WEIGHTS[it] for it in result.changes)
    return sum(weights) + WEIGHT_OF_FAILED_CASE * bool(result.failures)


def failures_of(expected: Expectations, side: Side, result: Result) -> Iterator[str]:
    """A case that could not be checked to its end has not passed, unless it only expects the calls that it ended at."""
    called, reply = [it.name for it in side.tool_calls], side.reply.casefold()
    if result.skipped or side.error:
        yield f"It {result.skipped}." if result.skipped else f"It failed: {side.error and side.error.message}"
        return
    if result.ended_early:
        calls = calls_of(result.content)
        last = [it.name for it in calls if it.step == calls[-1].step]
        if expected.lacks or expected.does_not_call or not set(last) <= set(expected.calls):
            yield f"It ended at a call of {', '.join(last)} that the original did not make."
    yield from (f"It did not call {it}." for it in expected.calls if it not in called)
    yield from (f"It called {it}." for it in expected.does_not_call if it in called)
    yield from (f'Its reply lacks "{it}".' for it in expected.has if it.casefold() not in reply)
    yield from (f'Its reply has "{it}".' for it in expected.lacks if it.casefold() in reply)
    cited = {*side.citations, *(it.partition("#page=")[0] for it in side.citations)}
    yield from (f"It did not cite {it}." for it in expected.cites if it not in cited)


def totals_of(items: Iterable[ReplayedTurn]) -> Totals:
    """It holds one item at a time."""
    totals, timed = Totals(), Counter[str]()
    for item in items:
        totals.turns += 1
        if not (result := item.result):
            continue
        totals.failed_cases += bool(result.failures)
        if result.skipped:
            totals.skipped += 1
            continue
        totals.replayed += 1
        totals.changed += bool(result.changes)
        totals.judge_cost += result.judge_cost
        for change in result.changes:
            totals.changes[change] += 1
        if result.verdict:
            totals.model_labelled_verdicts[result.verdict] += 1
        sides = [
            (totals.original, Side.original(item.turn, result)),
            (totals.candidate, Side.candidate(item.turn, result)),
        ]
        for sums, side in sides:
            sums.add(side.usage, side.cost)
        for name in ("first_token_ms", "duration_ms"):
            if all(getattr(side, name) is not None for _, side in sides):
                timed[name] += 1
                for sums, side in sides:
                    mean = getattr(sums, f"mean_{name}") or 0
                    setattr(sums, f"mean_{name}", mean + (getattr(side, name) - mean) / timed[name])
    return totals
