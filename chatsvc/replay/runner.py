"""Chooses a replay's turns, forecasts their cost, and replays a bounded number of them at a time."""

import heapq
import json
import math
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from chatsvc.domain.callers import Caller
from chatsvc.domain.errors import ChatError, InvalidRequest, NotFound, StorageUnavailable
from chatsvc.domain.hooks import PythonHook
from chatsvc.domain.replay import Replay, Result, Totals
from chatsvc.domain.spending import Spending
from chatsvc.domain.text import digest
from chatsvc.domain.turns import Failure, Turn, Usage
from chatsvc.logs import audit
from chatsvc.memory.summary_scheduler import SummaryScheduler
from chatsvc.models.hosted import find_hosted
from chatsvc.models.pricing import spending
from chatsvc.prompts.manifest import PromptLog
from chatsvc.replay.answering import answer
from chatsvc.replay.comparison import Side, changes_between, failures_of, size_of, totals_of
from chatsvc.replay.forecast import Forecaster
from chatsvc.replay.judge import Judge, judge_settings
from chatsvc.replay.past import Candidate, Rerun, Unreplayable
from chatsvc.settings import Settings
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.replays import ReplayedTurn, TurnPlace
from chatsvc.storage.stores import Stores
from chatsvc.tools.catalog import ToolCatalog
from chatsvc.turns.run import RunContext
from chatsvc.wording import Wording

SETTINGS_OF_ANSWERS = {"profiles", "models", "tools", "mcp", "templates", "timezone"}  # those that can change one
_JUDGE = "(judge)"  # the name of its profile


@dataclass(frozen=True)
class ReplayOptions:
    """What to replay, and how to judge it. A replay is continued by one with the same options and settings."""

    name: str
    filters: Filters
    sample: int | None = None
    seed: int = 0
    suite: str | None = None
    criteria: str | None = None
    judge_model: str = "default"


class Replayer:
    """`settings` are the candidate's. With `is_dry`, no model is asked and nothing is stored."""

    def __init__(
        self,
        stores: Stores,
        current: Settings,
        settings: Settings,
        catalog: ToolCatalog,
        hooks: Sequence[PythonHook],
        operator: Caller,
        options: ReplayOptions,
        *,
        is_dry: bool,
    ) -> None:
        self._stores, self._current, self._operator, self._options = stores, current, operator, options
        self._cases = {(it.session_id, it.turn): it.expectations for it in stores.cases.of_suite(options.suite or "")}
        if options.suite and not self._cases:
            known = ", ".join(stores.cases.suites()) or "none"
            raise InvalidRequest(f"There is no suite called '{options.suite}'; there are: {known}.")
        if options.criteria:
            if options.judge_model not in settings.models:
                raise InvalidRequest(
                    f"There is no model called '{options.judge_model}'; there are: {', '.join(settings.models)}."
                )
            settings = settings.model_copy(
                update={"profiles": settings.profiles | {_JUDGE: judge_settings(options.judge_model)}}
            )
        self._candidate = Candidate(stores, current, settings, catalog, hooks, None if is_dry else self._charge)
        judge = self._candidate.profiles.get(_JUDGE)
        self._judge = Judge(judge, options.criteria) if judge and options.criteria else None
        schedulers = {key: SummaryScheduler(model) for key, model in self._candidate.models.items()}
        self._context = RunContext(schedulers, Wording(settings, stores), settings.limits.tool_result_chars)
        self._hosted = cache(lambda key: find_hosted(current.models[key], current.servers))
        self._spent, self._turn_cost, self._lock = 0.0, 0.0, threading.Lock()
        chosen = [
            vars(options),
            settings.model_dump(include=SETTINGS_OF_ANSWERS - {"profiles", "models"}),
            [it.version for it in self._candidate.profiles],
        ]
        self._fingerprint = digest(json.dumps(chosen, default=str))
        # A suite is a gate, so its results are always fresh.
        self.replay: Replay | None = None if is_dry or options.suite else stores.replays.unfinished(self._fingerprint)

    def close(self) -> None:
        """Disconnect from the models."""
        self._candidate.close()

    @property
    def judge_has_price(self) -> bool:
        """True if there is no judge."""
        return not self._judge or self._judge.profile.model.spending("", "replay", Usage()).cost is not None

    def forecast(self) -> Iterator[tuple[ReplayedTurn, float | None]]:
        """Yield an estimate for each turn that is still to be replayed, with what it would cost without caching."""
        forecaster = Forecaster(self._stores, self._candidate)
        for turn in self._pending() if self.replay else self._stores.replays.turns_at(self._selected()):
            result, uncached = Result(original_cost=self._original_cost(turn), cost=0), None
            try:
                estimate = forecaster.estimate(self._candidate.set_up(turn))
                result, uncached = (
                    replace(result, usage=estimate.usage, cost=estimate.cost),
                    estimate.cost_without_caching,
                )
            except (Unreplayable, ChatError) as error:
                result = _not_answered(result, error)
                result = replace(result, skipped=result.skipped or f"would be refused: {error}", error=None)
            yield ReplayedTurn(turn, result), uncached

    def run(self, concurrency: int, max_cost: float | None, usual_cost: float) -> Generator[None, None, None]:
        """Yield once for each turn that is done. If it is closed, the turns under way are finished and stored.

        Each running turn counts towards `max_cost` with `usual_cost`, or with the most that one has cost.
        """
        self._candidate.allow_embeddings()
        self._turn_cost, limit = usual_cost, math.inf if max_cost is None else max_cost
        totals = self.totals() if self.replay else Totals()
        self._spent = (totals.candidate.cost or 0) + totals.judge_cost
        replay = self.replay = self.replay or self._stores.replays.begin(
            self._options.name, self._fingerprint, self._selected()
        )
        audit.info("audit", action="replay", actor=self._operator.user, replay=replay.id)
        running: set[Future[None]] = set()
        try:
            with ThreadPoolExecutor(concurrency) as pool:
                for turn in self._pending():
                    while running and (
                        len(running) == concurrency or self._spent + len(running) * self._turn_cost >= limit
                    ):
                        done, running = wait(running, return_when=FIRST_COMPLETED)
                        yield from (it.result() for it in done)
                    if self._spent >= limit:
                        break
                    running.add(pool.submit(self._replay_turn, replay, turn))
                yield from (it.result() for it in running)
        finally:
            self._stores.replays.stop(replay, self.totals())

    def totals(self) -> Totals:
        """Of all that has been replayed, by this run and any before it."""
        assert self.replay
        return totals_of(self._stores.replays.iter_turns(self.replay))

    def _selected(self) -> Iterable[TurnPlace]:
        options = self._options
        places = self._stores.replays.select(options.filters, options.suite)
        if not options.sample:
            return places
        return sorted(heapq.nsmallest(options.sample, places, key=lambda it: digest(f"{options.seed} {it}")))

    def _pending(self) -> Iterator[Turn]:
        assert self.replay
        return (it.turn for it in self._stores.replays.iter_turns(self.replay, only_pending=True))

    def _replay_turn(self, replay: Replay, turn: Turn) -> None:
        result, prompts = Result(original_cost=self._original_cost(turn), cost=0), PromptLog()
        try:
            rerun = self._candidate.set_up(turn)
        except (Unreplayable, ChatError) as error:
            result = _compared(turn, _not_answered(result, error))
        else:
            result, prompts = self._answered(rerun, result)
        sides = Side.original(turn, result), Side.candidate(turn, result)
        if expected := self._cases.get((turn.session_id, turn.number)):
            result = replace(result, failures=tuple(failures_of(expected, sides[1], result)))
        with suppress(NotFound):
            session = self._stores.sessions.get(turn.session_id)
            self._stores.replays.save(replay, session, turn.number, result, size_of(*sides, result), prompts)

    def _answered(self, rerun: Rerun, result: Result) -> tuple[Result, PromptLog]:
        turn, answered = rerun.original, answer(rerun, self._stores.quotes, self._context)
        own = {
            name: getattr(answered.turn, name)
            for name in ("content", "opening", "finish_reason", "error", "usage", "first_token_ms")
        }
        result = replace(result, **own, ended_early=answered.ended_early, duration_ms=answered.duration_ms)
        result = _compared(turn, replace(result, cost=self._charge_all(answered.spent)))
        if self._judge and result.changes and not (result.error or turn.error):
            verdict, spent = self._judge.compare(rerun, Side.original(turn, result), Side.candidate(turn, result))
            result = replace(result, verdict=verdict, judge_cost=self._charge_all(spent) or 0)
        self._turn_cost = max(self._turn_cost, (result.cost or 0) + result.judge_cost)
        return result, answered.prompts

    def _charge_all(self, spent: Sequence[Spending]) -> float | None:
        for it in spent:
            self._charge(it)
        return None if any(it.cost is None for it in spent) else sum(it.cost or 0 for it in spent)

    def _charge(self, spent: Spending) -> None:
        """It goes to the operator's account, so that it uses up no customer's quota or budget."""
        with self._lock:
            self._spent += spent.cost or 0
        self._stores.ledger.add_outside_budgets(self._operator.user, replace(spent, purpose="replay"))

    def _original_cost(self, turn: Turn) -> float | None:
        """At today's price of its model. A model whose name is not set is taken to be its profile's."""
        current, usages = self._current, [it.usage for it in turn.steps]
        profile = current.profiles.get(current.profile_name(turn.profile))
        keys = [key for key, it in current.models.items() if it.name == turn.model]
        keys += [profile.model] if profile and not current.models[profile.model].name else []
        if not (keys and turn.model):
            return None if turn.usage.total else 0
        costs = [spending(current.models[keys[0]], self._hosted(keys[0]), "", "turn", it).cost for it in usages]
        return None if None in costs else sum(filter(None, costs))


def _not_answered(result: Result, error: Unreplayable | ChatError) -> Result:
    """That the candidate would have refused a turn is a finding. A database that is down is none."""
    if isinstance(error, StorageUnavailable):
        raise error
    if isinstance(error, Unreplayable | NotFound):
        return replace(result, skipped=str(error) if isinstance(error, Unreplayable) else "is being erased")
    return replace(result, error=Failure(error.code, error.message))


def _compared(turn: Turn, result: Result) -> Result:
    if result.skipped:
        return result
    changes = changes_between(Side.original(turn, result), Side.candidate(turn, result), ended_early=result.ended_early)
    return replace(result, changes=tuple(changes))
