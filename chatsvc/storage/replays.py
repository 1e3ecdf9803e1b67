"""The store for replays. A result belongs to its turn, and is erased with it."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import NotFound
from chatsvc.domain.paging import Page, PageRequest, iter_pages
from chatsvc.domain.replay import Replay, Result, Totals
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn
from chatsvc.prompts.manifest import PromptLog, PromptManifest, load_manifests
from chatsvc.storage.archive.queries import ArchiveQueries, Filters
from chatsvc.storage.sessions import require_locked
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.paging import fetch_page
from chatsvc.storage.sql.schema import cases, replay_formats, replays, sessions, turns
from chatsvc.storage.sql.schema import replay_results as results
from chatsvc.storage.turns.reads import SELECT_TURNS
from chatsvc.storage.turns.rows import turn_from_row

BATCH = 500
TURNS_PER_READ = 50
MAX_LISTED = 200
_RESULT, _TOTALS = TypeAdapter(Result), TypeAdapter(Totals)
_source = turns.alias()
_IS_COPY_IN_A_FORK = turns.c.imported & sa.exists().where(
    *(_source.c[name] == turns.c[name] for name in ("user_id", "created_at", "message")),
    _source.c.session_key < turns.c.session_key,
)
# A model answered a message, here or elsewhere, and was not stopped by the user.
_IS_REPLAYABLE = sa.and_(
    ~turns.c.by_service,
    ~_IS_COPY_IN_A_FORK,
    turns.c.status.in_(["completed", "failed", "waiting"]) | ((turns.c.status == "cancelled") & turns.c.used_tools),
    turns.c.model.is_not(None)
    | (turns.c.imported & (turns.c.message != "") & ((turns.c.reply != "") | turns.c.used_tools)),
)
_IS_ITS_TURN = (results.c.session_key == turns.c.session_key) & (results.c.number == turns.c.number)
_PLACE = list(turns.c["session_key", "number"])
_WITH_TURNS = SELECT_TURNS.add_columns(results.c.size, results.c.result).join(results, _IS_ITS_TURN)

TurnPlace = tuple[int, int]  # a session's key and a turn's number


@dataclass(frozen=True)
class ReplayedTurn:
    """A turn of a replay, with its result once it has one."""

    turn: Turn
    result: Result | None


class ReplayStore:
    """A replay's turns are chosen once, when it begins. So it can be continued, whatever has been said since."""

    def __init__(self, database: Database, queries: ArchiveQueries, clock: Clock) -> None:
        self._database, self._queries, self._clock = database, queries, clock

    def select(self, filters: Filters, suite: str | None) -> Iterator[TurnPlace]:
        """Yield the turns that can be replayed among those that `filters` select, or all such cases of a suite."""
        in_suite = sa.tuple_(*_PLACE).in_(sa.select(*cases.c["session_key", "number"]).filter_by(suite=suite))
        query = sa.select(*_PLACE).join_from(turns, sessions).where(*self._queries.turn_conditions(filters))
        query = query.where(sessions.c.deleted_at.is_(None), in_suite if suite else _IS_REPLAYABLE)

        def fetch(request: PageRequest) -> Page[TurnPlace]:
            with self._database.snapshot() as connection:
                return fetch_page(connection, query, _PLACE, request, lambda row: (row[0], row[1]))

        return (place for page in iter_pages(fetch, BATCH) for place in page)

    def turns_at(self, places: Iterable[TurnPlace]) -> Iterator[Turn]:
        """Yield those of these turns that still exist."""
        rest = iter(places)
        while batch := list(islice(rest, TURNS_PER_READ)):
            query = SELECT_TURNS.where(sa.tuple_(turns.c.session_key, turns.c.number).in_(batch))
            with self._database.read() as connection:
                rows = connection.execute(query.order_by(*turns.primary_key)).all()
            yield from map(turn_from_row, rows)

    def has_lost_history(self, session: Session, turn: Turn) -> bool:
        """Whether turns that came before this one have since been taken out of the conversation."""
        replaced = sa.select(turns.c.number).filter_by(session_key=session.key)
        replaced = replaced.where(turns.c.number < (turn.replaces or turn.number), turns.c.superseded_by > turn.number)
        with self._database.read() as connection:
            return (turn.superseded_by or turn.number) < turn.number or bool(connection.scalar(replaced.limit(1)))

    def begin(self, name: str, fingerprint: str, places: Iterable[TurnPlace]) -> Replay:
        """Store a replay of these turns. Only once they are all stored can it be found and continued."""
        replay, rest = Replay(f"replay_{secrets.token_hex(6)}", name, self._clock()), iter(places)
        with self._database.write() as connection:
            connection.execute(
                sa.insert(replays).values(id=replay.id, name=name, created_at=replay.created_at, fingerprint="")
            )
        while batch := list(islice(rest, BATCH)):
            chosen = sa.select(turns.c.session_key, turns.c.number, sa.literal(replay.id))
            chosen = chosen.where(sa.tuple_(turns.c.session_key, turns.c.number).in_(batch))
            with self._database.write() as connection:
                connection.execute(sa.insert(results).from_select(["session_key", "number", "replay_id"], chosen))
        self._update(replay, fingerprint=fingerprint)
        return replay

    def unfinished(self, fingerprint: str) -> Replay | None:
        """The replay with this fingerprint that was interrupted, if there is one."""
        return next(iter(self._replays(replays.c.fingerprint == fingerprint, replays.c.finished_at.is_(None))), None)

    def latest(self) -> list[Replay]:
        """Newest first."""
        return self._replays()

    def get(self, replay_id: str) -> Replay:
        """Raises NotFound."""
        if not (found := self._replays(replays.c.id == replay_id)):
            raise NotFound("There is no such replay.")
        return found[0]

    def stop(self, replay: Replay, totals: Totals) -> None:
        """Record how far it has got."""
        is_finished = totals.replayed + totals.skipped == totals.turns
        self._update(
            replay, summary=_TOTALS.dump_json(totals).decode(), finished_at=self._clock() if is_finished else None
        )

    def delete(self, replay: Replay) -> None:
        """With its results."""
        with self._database.write() as connection:
            for table in (results, replay_formats):
                connection.execute(sa.delete(table).filter_by(replay_id=replay.id))
            connection.execute(sa.delete(replays).filter_by(id=replay.id))

    def save(
        self, replay: Replay, session: Session, number: int, result: Result, size: int, prompts: PromptLog
    ) -> None:
        """Store a turn's result, unless the turn has been erased meanwhile."""
        its = {"replay_id": replay.id, "session_key": session.key}
        change = sa.update(results).filter_by(**its, number=number)
        change = change.values(result=_RESULT.dump_json(result).decode(), size=size)
        with suppress(NotFound), self._database.write() as connection:
            require_locked(connection, session)
            if connection.execute(change.values(manifests=prompts.json)).rowcount:
                known = set(connection.scalars(sa.select(replay_formats.c.digest).filter_by(**its)))
                for digest, frame in {it.format.digest: it.format.json for it in prompts.new}.items():
                    if digest not in known:
                        connection.execute(sa.insert(replay_formats).values(**its, digest=digest, frame=frame))

    def iter_turns(self, replay: Replay, *, only_pending: bool = False) -> Iterator[ReplayedTurn]:
        """Yield its turns, session by session."""
        conditions = [results.c.result.is_(None)] if only_pending else []
        fetch = partial(self._page, replay, conditions, _PLACE)
        return (it for page in iter_pages(fetch, TURNS_PER_READ) for it in page)

    def page(self, replay: Replay, request: PageRequest) -> Page[ReplayedTurn]:
        """A page of its results, by the size of their changes."""
        return self._page(replay, [results.c.result.is_not(None)], [results.c.size, *_PLACE], request)

    def prompts_of(
        self, replay: Replay, session: Session, number: int
    ) -> tuple[Result, list[PromptManifest], dict[str, str]]:
        """A result, the manifests of its prompts, and their formats by digest. Raises NotFound if it has none."""
        its = {"replay_id": replay.id, "session_key": session.key}
        with self._database.read() as connection:
            row = connection.execute(
                sa.select(*results.c["result", "manifests"]).filter_by(**its, number=number)
            ).first()
            formats = connection.execute(sa.select(*replay_formats.c["digest", "frame"]).filter_by(**its)).all()
        if not (row and row.manifests):
            raise NotFound("This replay sent no prompt for that turn.")
        return _RESULT.validate_json(row.result), load_manifests(row.manifests), {it[0]: it[1] for it in formats}

    def _page(
        self, replay: Replay, conditions: Sequence[Any], order: Sequence[sa.Column[Any]], request: PageRequest
    ) -> Page[ReplayedTurn]:
        def build(row: Any) -> ReplayedTurn:
            return ReplayedTurn(turn_from_row(row), row.result and _RESULT.validate_json(row.result))

        query = _WITH_TURNS.where(results.c.replay_id == replay.id, sessions.c.deleted_at.is_(None), *conditions)
        with self._database.snapshot() as connection:
            return fetch_page(connection, query, order, request, build)

    def _replays(self, *conditions: sa.ColumnElement[bool]) -> list[Replay]:
        query = sa.select(replays).where(*conditions).order_by(replays.c.created_at.desc()).limit(MAX_LISTED)
        with self._database.read() as connection:
            return [
                Replay(it.id, it.name, it.created_at, it.finished_at, it.summary and _TOTALS.validate_json(it.summary))
                for it in connection.execute(query)
            ]

    def _update(self, replay: Replay, **values: object) -> None:
        with self._database.write() as connection:
            connection.execute(sa.update(replays).filter_by(id=replay.id).values(**values))
