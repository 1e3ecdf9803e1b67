"""What prompts are made from: usable turns, summaries, and the recipes of past prompts."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from chatsvc.domain import MAX_TURN_NUMBER, Session, Summary, Turn, Usage
from chatsvc.errors import NotFound
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.frame import Exchange, Frame
from chatsvc.prompts.recipe import Recipe, load_recipes
from chatsvc.storage import search
from chatsvc.storage.allowances import Allowance
from chatsvc.storage.database import Database
from chatsvc.storage.schema import frames, is_usable, sessions, summaries, turns
from chatsvc.storage.sessions import new_version, no_such_session

BATCH = 32
_columns = [turns.c[name] for name in ("number", "message", "reply", "opening", "tokens", "counted_by", "created_at")]
_OF_SESSION = sa.select(*_columns).where(turns.c.session_key == sa.bindparam("key"))
_RANGE = _OF_SESSION.where(is_usable, turns.c.number.between(sa.bindparam("first"), sa.bindparam("last"))).limit(BATCH)
_OLDEST_FIRST, _NEWEST_FIRST = _RANGE.order_by(turns.c.number), _RANGE.order_by(turns.c.number.desc())
_NUMBERED = _OF_SESSION.where(turns.c.number.in_(sa.bindparam("numbers", expanding=True)))
_USABLE_NUMBERED = _NUMBERED.where(is_usable)

# An edit supersedes every turn from some number on, so a summary holds as long as its last turn does.
_last_turn = (turns.c.session_key == summaries.c.session_key) & (turns.c.number == summaries.c.through)
CURRENT_SUMMARIES = (
    sa.select(summaries)
    .where(summaries.c.session_key == sa.bindparam("key"), summaries.c.through < sa.bindparam("before"))
    .where(sa.select(turns.c.superseded_by).where(_last_turn).scalar_subquery().is_(None))
)
_NEWEST_SUMMARY = CURRENT_SUMMARIES.order_by(summaries.c.through.desc()).limit(1)


@dataclass(frozen=True)
class StoredTurn:
    exchange: Exchange
    counted_by: str | None
    created_at: datetime


@dataclass(frozen=True)
class NewSummary:
    summary: Summary
    model: str
    usage: Usage
    created_at: datetime


class HistoryStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def walk(self, session: Session, first: int, last: int, *, backwards: bool = False) -> Iterator[StoredTurn]:
        """Usable turns, read a batch at a time as they are asked for. No connection is held in between."""
        while first <= last:
            with self._database.read() as connection:
                values = {"key": session.key, "first": first, "last": last}
                rows = connection.execute(_NEWEST_FIRST if backwards else _OLDEST_FIRST, values).all()
            yield from map(_stored, rows)
            if len(rows) < BATCH:
                return
            first, last = (first, rows[-1].number - 1) if backwards else (rows[-1].number + 1, last)

    def usable(self, session: Session, numbers: Collection[int]) -> list[StoredTurn]:
        with self._database.read() as connection:
            rows = connection.execute(_USABLE_NUMBERED, {"key": session.key, "numbers": list(numbers)})
            return [_stored(row) for row in rows]

    def postings(self, session: Session, terms: list[str], most: int) -> dict[str, list[int] | None]:
        return search.postings(self._database, session.key, terms, most)

    def summary(self, session: Session, before: int = MAX_TURN_NUMBER) -> Summary | None:
        """The newest summary that covers only current turns below `before`."""
        with self._database.read() as connection:
            return _newest_summary(connection, session, before)

    def add_summary(
        self, session: Session, base: Summary | None, new: NewSummary, quota: Allowance | None
    ) -> tuple[str, str] | None:
        """Stores a summary unless another has overtaken its base. Returns the session's old and new versions."""
        this_session = sessions.c.key == session.key
        with self._database.write() as connection:
            old = connection.scalar(sa.select(sessions.c.version).where(this_session).with_for_update(key_share=True))
            if quota:
                quota.spend(connection, new.usage.total)
            still_current = connection.execute(_USABLE_NUMBERED, {"key": session.key, "numbers": [new.summary.through]})
            if not old or not still_current.first() or _newest_summary(connection, session, MAX_TURN_NUMBER) != base:
                return None
            row = {"session_key": session.key, "model": new.model, "created_at": new.created_at}
            connection.execute(sa.insert(summaries), row | vars(new.summary) | vars(new.usage))
            connection.execute(sa.update(sessions).where(this_session).values(version=(version := new_version())))
        return old, version

    def recipes(self, session: Session, number: int) -> list[Recipe]:
        with self._database.read() as connection:
            text = connection.scalar(
                sa.select(turns.c.recipes).where(turns.c.session_key == session.key, turns.c.number == number)
            )
        return load_recipes(text) if text else []

    def prompts(self, session: Session, turn: Turn) -> list[Prompt]:
        """Each request that a turn made, rebuilt exactly."""
        if recipes := self.recipes(session, turn.number):
            return [self._rebuild(session, turn, recipe) for recipe in recipes]
        why = "it was imported" if turn.imported else "none has been recorded"
        raise NotFound(f"Turn {turn.number} has no prompt: {why}.")

    def _rebuild(self, session: Session, turn: Turn, recipe: Recipe) -> Prompt:
        with self._database.read() as connection:
            rows = connection.execute(_NUMBERED, {"key": session.key, "numbers": list(recipe.turn_numbers)})
            quoted = {row.number: _stored(row).exchange for row in rows}
            notes = connection.scalar(
                sa.select(summaries.c.text).filter_by(session_key=session.key, through=recipe.summary or 0)
            )
            frame = connection.scalar(sa.select(frames.c.frame).filter_by(session_key=session.key, digest=recipe.frame))
        if not frame or quoted.keys() != recipe.turn_numbers:
            raise no_such_session()  # it is being erased
        summary = Summary(recipe.summary, notes) if recipe.summary and notes else None
        return recipe.rebuild(turn, Frame.from_json(frame), summary, quoted)


def _newest_summary(connection: sa.Connection, session: Session, before: int) -> Summary | None:
    row = connection.execute(_NEWEST_SUMMARY, {"key": session.key, "before": before}).first()
    return Summary(row.through, row.text) if row else None


def _stored(row: Any) -> StoredTurn:
    number, message, reply, opening, tokens, counted_by, created_at = row
    return StoredTurn(Exchange(number, message, reply, opening, tokens or 0), counted_by, created_at)
