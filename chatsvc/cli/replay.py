"""`chatsvc replay`."""

import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any

import click
from pydantic_core import to_json, to_jsonable_python

from chatsvc.app import tool_catalog
from chatsvc.cli import listing
from chatsvc.cli.archive import filter_options
from chatsvc.cli.common import app_option, load_app, operator, printable, with_progress
from chatsvc.domain.clock import utc_now
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.paging import iter_pages
from chatsvc.domain.replay import Replay, Totals
from chatsvc.replay.comparison import totals_of
from chatsvc.replay.runner import SETTINGS_OF_ANSWERS, Replayer, ReplayOptions
from chatsvc.settings import Settings
from chatsvc.settings.sources import load_candidate_settings
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.replays import ReplayedTurn
from chatsvc.storage.sql.migration import require_migrated
from chatsvc.storage.stores import Stores
from chatsvc.web.admin.schemas import ReplayItem

SHOWN_CHANGES = 5

note = partial(click.echo, err=True)


@click.command()
@click.option(
    "--against",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="The settings to try. Unset: today's, to see the noise.",
)
@click.option("--suite", metavar="NAME", help="Replay this suite's cases, and exit with 1 if one fails.")
@click.option("--sample", type=click.IntRange(1), help="Replay only this many turns, chosen at random.")
@click.option("--seed", default=0, show_default=True, help="The same seed chooses the same turns.")
@click.option("--dry-run", is_flag=True, help="Only forecast the bill. No model is called.")
@click.option("--max-cost", type=click.FloatRange(0), help="Stop at this much, give or take one turn.")
@click.option("--concurrency", default=4, type=click.IntRange(1, 64), show_default=True, help="Turns at once.")
@click.option("--judge", metavar="CRITERIA", help="Have a model say which answer meets these better.")
@click.option("--judge-model", metavar="KEY", default="default", show_default=True, help="A key of [models].")
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("--yes", is_flag=True, help="On a terminal, do not ask after the forecast.")
@app_option
@filter_options
def replay(filters: Filters, against: Path | None, app: str | None, form: str, dry_run: bool, **given: Any) -> None:
    """Take stored turns again under other settings, and report what changes. No tool runs, and no session changes.

    Summaries are those that were stored, and of the hooks only `after_reply` runs.

    If it is interrupted or reaches --max-cost, it exits with 1, and the same command continues it.
    """
    chat, keep = load_app(app, {}), click.get_current_context().with_resource
    current = chat.load_settings()
    settings = load_candidate_settings(against, chat.config, chat.overrides) if against else current
    stores, catalog = keep(closing(Stores(current, utc_now))), keep(closing(tool_catalog(settings, chat.python_tools)))
    require_migrated(stores.database)
    name = " ".join(
        filter(None, [against.name if against else "unchanged settings", given["suite"] and f"({given['suite']})"])
    )
    options = ReplayOptions(name, filters, *(given[it] for it in ("sample", "seed", "suite", "judge", "judge_model")))
    replayer = keep(
        closing(Replayer(stores, current, settings, catalog, chat.python_hooks, operator(), options, is_dry=dry_run))
    )
    note(printable(f"Settings that differ: {', '.join(_differences(current, settings)) or 'none'}."))
    is_listed = dry_run and form == "json"
    estimates = keep(tempfile.TemporaryFile("w+", encoding="utf-8")) if is_listed else None  # noqa: SIM115
    forecast, uncached = _forecast(replayer, estimates)
    click.echo(listing.forecast(forecast, uncached), err=not dry_run or form == "json")
    if estimates:
        estimates.seek(0)
        _print_json(to_jsonable_python(forecast) | {"dry_run": True, "cost_without_caching": uncached}, estimates)
    if not dry_run:
        totals = _run(replayer, forecast, given["concurrency"], given["max_cost"], asks=not given["yes"])
        assert replayer.replay
        _report(stores, replayer.replay, totals, form)
        sys.exit(bool(totals.failed_cases or totals.replayed + totals.skipped < totals.turns))


def _forecast(replayer: Replayer, estimates: IO[str] | None) -> tuple[Totals, float | None]:
    uncached = 0.0

    def items() -> Iterator[ReplayedTurn]:
        nonlocal uncached
        for item, cost in replayer.forecast():
            uncached += cost or 0
            if estimates:
                print(ReplayItem.of(item).model_dump_json(), file=estimates)
            yield item

    totals = totals_of(items())
    if not (totals.turns or replayer.replay):
        raise InvalidRequest("The filters select no turn that a model has answered.")
    return totals, None if totals.candidate.cost is None else uncached


def _run(replayer: Replayer, forecast: Totals, concurrency: int, max_cost: float | None, *, asks: bool) -> Totals:
    if max_cost is not None and (forecast.candidate.cost is None or not replayer.judge_has_price):
        raise InvalidRequest("--max-cost cannot be kept, since a model has no price. Set its price in the settings.")
    if replayer.replay:
        note(f"This continues {replayer.replay.id}.")
    if asks and sys.stdin.isatty():
        click.confirm("Go ahead?", abort=True, err=True)
    usual_cost = (forecast.candidate.cost or 0) / max(1, forecast.replayed)
    with suppress(KeyboardInterrupt), closing(replayer.run(concurrency, max_cost, usual_cost)) as turns:
        for _ in with_progress(turns, forecast.turns, "turns"):
            pass
    if not replayer.replay:
        raise click.Abort
    return replayer.totals()


def _report(stores: Stores, run: Replay, totals: Totals, form: str) -> None:
    pages = iter_pages(lambda request: stores.replays.page(run, replace(request, descending=True)), 50)
    items = (ReplayItem.of(it) for page in pages for it in page)
    if form == "json":
        _print_json(to_jsonable_python(totals) | {"id": run.id}, (it.model_dump_json() for it in items))
    else:
        notable = takewhile(lambda it: it.changes or it.failures, items)
        shown = islice(notable, max(SHOWN_CHANGES, totals.failed_cases))
        click.echo("\n\n".join([listing.replay_totals(totals), *map(listing.replay_item, shown)]))
        click.echo(f"\nAll of it is in the console: /admin#view=replays&replay={run.id}")
    if left := totals.turns - totals.replayed - totals.skipped:
        note(f"It stopped with {left} turns left. Run it again to go on, with a higher --max-cost if it reached that.")


def _print_json(summary: Mapping[str, object], items: Iterable[str]) -> None:
    """It holds one item at a time."""
    click.echo(f'{{"summary": {to_json(summary).decode()}, "items": [', nl=False)
    for index, item in enumerate(items):
        click.echo("," * bool(index) + item.rstrip("\n"), nl=False)
    click.echo("]}")


def _differences(current: Settings, candidate: Settings) -> Iterator[str]:
    def walk(path: str, old: object, new: object) -> Iterator[str]:
        if isinstance(old, dict) and isinstance(new, dict) and path.count(".") < 3:
            for key in old | new:
                yield from walk(f"{path}.{key}", old.get(key), new.get(key))
        elif old != new:
            yield path[1:]

    return walk("", *(it.model_dump(include=SETTINGS_OF_ANSWERS) for it in (current, candidate)))
