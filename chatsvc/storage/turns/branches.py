"""The store for the versions of turns: reading the tree that they form, and changing its current branch."""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from chatsvc.concurrency import cooperatively
from chatsvc.domain.branches import TurnLinks, TurnTree
from chatsvc.domain.clock import Clock
from chatsvc.domain.errors import AlreadySettled
from chatsvc.domain.parts import calls_of, load_content
from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import MAX_TURN_NUMBER
from chatsvc.prompts.manifest import load_manifests, window_start_of
from chatsvc.storage.history import read_latest_summary
from chatsvc.storage.rewriting import require_idle
from chatsvc.storage.sessions import new_cache_token, next_change, require_locked, update_default_title
from chatsvc.storage.sql.database import Database
from chatsvc.storage.sql.schema import is_usable, sessions, took_effect, turns

NUMBERS_PER_STATEMENT = 500


class BranchStore:
    """Reads and selects branches. Each takes time in proportion to the session's length, but reads none of its text."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    def tree(self, session: Session) -> TurnTree:
        """How the session's turns follow and replace each other."""
        with self._database.read() as connection:
            return _read_tree(connection, session)

    def version_groups(self, session: Session) -> list[list[int]]:
        """For each turn that another has replaced, its number and those of its other versions that can be selected."""
        edits = sa.select(turns.c.number, turns.c.replaces, took_effect).filter_by(session_key=session.key)
        with self._database.read() as connection:
            rows = connection.execute(edits.where(turns.c.replaces.is_not(None)).order_by(turns.c.number)).all()
        originals, versions = dict[int, int](), defaultdict[int, list[int]](list)
        for number, replaces, can_be_selected in cooperatively(rows):
            originals[number] = original = originals.get(replaces, replaces)
            if can_be_selected:
                versions[original].append(number)
        return [[original, *others] for original, others in sorted(versions.items())]

    def require_may_replace(self, session: Session, number: int) -> None:
        """Raise AlreadySettled if an edit of this turn would part a request from its outcome."""
        later = sa.select(turns.c.number).filter_by(session_key=session.key, by_service=True, superseded_by=None)
        with self._database.read() as connection:
            if connection.scalar(later.where(turns.c.number >= number).limit(1)):
                kept = {it for it in _read_tree(connection, session).current if it < number}
                _require_outcomes_kept(connection, session, kept)

    def select(self, session: Session, number: int) -> None:
        """Make the branch that this turn is on the current one. Raises SessionBusy if a turn has not ended."""
        with self._database.write() as connection:
            locked = require_locked(connection, session)
            require_idle(connection, session, locked.queued_turns)
            tree = _read_tree(connection, session)
            current, branch = set(tree.current), tree.branch_of(number)
            if number in current:
                return
            _require_outcomes_kept(connection, session, set(branch))
            its_turn = sa.update(turns).filter_by(session_key=session.key, number=sa.bindparam("turn"))
            if parents := [{"turn": turn, "parent": parent} for turn, parent in tree.parents_to_store().items()]:
                connection.execute(its_turn, parents)
            left, restored = current.difference(branch), set(branch) - current
            _set_superseded_by(connection, session, left, min(restored))
            _set_superseded_by(connection, session, restored, None)
            connection.execute(
                sa.update(sessions)
                .filter_by(key=session.key)
                .values(
                    version=new_cache_token(),
                    window_start=_window_start(connection, session),
                    last_active_at=self._clock(),
                )
            )
            update_default_title(connection, session.key, replaced=min(left), by=min(restored))


def _read_tree(connection: sa.Connection, session: Session) -> TurnTree:
    links = sa.select(*turns.c["number", "replaces", "superseded_by", "parent"]).filter_by(session_key=session.key)
    rows = [TurnLinks(*row) for row in cooperatively(connection.execute(links.order_by(turns.c.number)))]
    return TurnTree(rows)


def _require_outcomes_kept(connection: sa.Connection, session: Session, branch: Collection[int]) -> None:
    asking = sa.select(turns.c.number, turns.c.parts).filter_by(session_key=session.key, used_tools=True)
    for number, parts in connection.execute(asking.where(turns.c.parts.contains('"settled_in"'))):
        outcomes = (call.settled_in for call in calls_of(load_content(parts, "")) if call.settled_in)
        if number in branch and (lost := [it for it in outcomes if it not in branch]):
            message = f"That would remove turn {lost[0]}, which has the outcome of a request. Send a new message."
            raise AlreadySettled(message, session_id=session.id, turn=lost[0])


def _set_superseded_by(connection: sa.Connection, session: Session, numbers: Collection[int], by: int | None) -> None:
    listed, update = list(numbers), sa.update(turns).filter_by(session_key=session.key)
    update = update.values(superseded_by=by, change_number=next_change(connection, session.key))
    for first in cooperatively(range(0, len(listed), NUMBERS_PER_STATEMENT)):
        connection.execute(update.where(turns.c.number.in_(listed[first : first + NUMBERS_PER_STATEMENT])))


def _window_start(connection: sa.Connection, session: Session) -> int:
    """Where the window of the current branch began at its last turn, or just after its summary if that is later."""
    last = sa.select(turns.c.recipes).filter_by(session_key=session.key).where(is_usable)
    manifests = load_manifests(connection.scalar(last.order_by(turns.c.number.desc()).limit(1)) or "[]")
    summary = read_latest_summary(connection, session, MAX_TURN_NUMBER)
    return max(window_start_of(manifests), summary.through + 1 if summary else 1)
