"""Streams, waits for or cancels a turn, whichever worker is running it.

Events are not stored. They are derived from the turn's parts so far, and so are the same on every worker.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from chatsvc.concurrency import heartbeat_seconds
from chatsvc.domain.errors import NotFound, StorageUnavailable
from chatsvc.domain.events import Delta, Done, Event, Heartbeat, PartDelta, PartSet, Position, Start
from chatsvc.domain.parts import (
    ONLY_FOR_MODELS,
    CallState,
    Content,
    Part,
    TextPart,
    ToolCall,
    files_of,
    open_calls,
    reply_of,
)
from chatsvc.domain.sessions import Session
from chatsvc.domain.text import without_spaces
from chatsvc.domain.turns import Turn
from chatsvc.storage.redis.relay import RelayedTurn
from chatsvc.storage.stores import Stores
from chatsvc.storage.turns.rows import WORKER_LOST
from chatsvc.turns.view import TurnView
from chatsvc.turns.worker import RELAY_SECONDS, TurnWorker

T = TypeVar("T")
HEARTBEAT_SECONDS = 10
SQL_POLL_SECONDS = 0.5


class ReplyEvents:
    """The visible answer alone, as one growing text."""

    def __init__(self, after: int = 0) -> None:
        self._sent = after

    def since_last(self, content: Content) -> Iterator[Event]:
        """Yield what is new in `content`."""
        if len(reply := reply_of(content)) > self._sent:
            yield Delta(reply[self._sent :], len(reply))
            self._sent = len(reply)


class PartEvents:
    """Every part. Parts are only ever added, except that the last one's text grows and a call's state changes."""

    def __init__(self, turn: Turn, after: Position | None, view: TurnView | None) -> None:
        self._message = replace(turn, content=()).parts
        self._turn, self._view = turn, view
        self._position = after or end_of([*self._message, *files_of(turn.content)])
        self._states: dict[str, CallState] = {}

    def since_last(self, content: Content) -> Iterator[Event]:
        """Yield what is new in `content`."""
        shown = self._view.content(self._turn, content) if self._view else content
        parts = [*self._message, *(part for part in shown if part.type not in ONLY_FOR_MODELS)]
        count, offset = self._position
        if len(parts) < count:
            return  # it is an older state than the client's, such as one that was saved to SQL a moment ago
        # A call's state is final once its result is there. A client that resumes may have missed any other's change.
        for call in open_calls(parts[:count]):
            if self._states.get(call.id) != call.state:
                self._states[call.id] = call.state
                yield PartSet(parts.index(call), call, self._position)
        if count and isinstance(last := parts[count - 1], TextPart) and len(last.text) > offset:
            self._position = Position(count, len(last.text))
            yield PartDelta(count - 1, last.text[offset:], self._position)
        for index, part in enumerate(parts[count:], count):
            self._position = end_of(parts[: index + 1])
            if isinstance(part, ToolCall):
                self._states[part.id] = part.state
            yield PartSet(index, part, self._position)


def end_of(parts: Sequence[Part]) -> Position:
    """The position of a client that has all of these parts."""
    return Position(len(parts), len(parts[-1].text) if parts and isinstance(parts[-1], TextPart) else 0)


@dataclass(frozen=True)
class TurnStreams:
    """Makes handles."""

    stores: Stores
    worker: TurnWorker

    def of(self, session: Session, turn: Turn, *, is_repeat: bool = False) -> "TurnHandle":
        """The handle for a turn in any state."""
        return TurnHandle(self.stores, self.worker, session, turn, is_repeat=is_repeat)


class TurnHandle:
    """A reference to one turn. Dropping it, or leaving its events unread, has no effect on the turn."""

    def __init__(
        self, stores: Stores, worker: TurnWorker, session: Session, turn: Turn, *, is_repeat: bool = False
    ) -> None:
        self._stores = stores
        self._worker = worker
        self._run = worker.find(turn)
        self.session = session
        self.turn = turn  # as it was when the handle was made
        self.is_repeat = is_repeat  # an earlier attempt at the same request started the turn

    def wait(self) -> Turn:
        """Wait until the turn has ended or is waiting for the client, and return it, whatever its status."""
        if self._run and (final := self._run.wait()):
            return final
        return next(final for _, final in self._poll() if final)

    def cancel(self, *, even_if_waiting: bool = True) -> Turn:
        """Stop the turn, and return it once it has ended. One that has ended stays as it is, for good."""
        stores, turn = self._stores, self.turn
        while turn.is_under_way or (turn.status == "waiting" and even_if_waiting) or turn.is_retryable:
            if turn.status in ("queued", "waiting"):
                stores.turn_writes.cancel(self.session, turn)
            else:
                stores.turn_writes.request_cancel(self.session, turn.number)
            if turn.status == "running":
                self._worker.stop(turn)
                turn = TurnHandle(stores, self._worker, self.session, turn).wait()
            else:
                turn = stores.turns.get(self.session, turn.number)
        return turn

    def events(self, after: int | None = None) -> Iterator[Event]:
        """Yield one Start, the reply's deltas, and one Done. With `after`, only what follows that offset in it."""
        after = self._if_still_valid(after)
        return self._events(ReplyEvents(after or 0), from_start=after is None)

    def part_events(self, after: Position | None = None, *, view: TurnView | None) -> Iterator[Event]:
        """Like `events`, but with every part that `view` shows in place of the reply alone."""
        after = self._if_still_valid(after)
        return self._events(PartEvents(self.turn, after, view), from_start=after is None)

    def reply_begins_with(self, start: str) -> bool:
        """Whether the reply begins with this text, which has no white space. It waits no longer than it must."""
        text = ""
        for event in self.events():
            if isinstance(event, Delta):
                text += without_spaces(event.text)
            if len(text) >= len(start) or not (start.startswith(text) and isinstance(event, Start | Delta)):
                break
        return text.startswith(start)

    def _if_still_valid(self, after: T | None) -> T | None:
        """A retried turn always streams from the start, because the retry discards its partial text."""
        return None if self.turn.attempt else after

    def _events(self, changes: ReplyEvents | PartEvents, *, from_start: bool) -> Iterator[Event]:
        if from_start:
            yield Start(_at_start(self.turn))
        last_sent_at = time.monotonic()
        for content, final in self._run.watch(heartbeat_seconds(HEARTBEAT_SECONDS)) if self._run else self._poll():
            for event in changes.since_last(content):
                yield event
                last_sent_at = time.monotonic()
            if final:
                yield Done(final)
                return
            if time.monotonic() - last_sent_at > heartbeat_seconds(HEARTBEAT_SECONDS) / 2:
                yield Heartbeat()
                last_sent_at = time.monotonic()

    def _poll(self) -> Iterator[tuple[Content, Turn | None]]:
        """Watch a turn that is queued or on another worker, as `TurnRun.watch` does here.

        Its parts come quickly through Redis, or slowly through SQL if Redis is down. Only SQL says how it ended.
        """
        turn, next_read, last_read, revision = self.turn, 0.0, time.monotonic(), 0
        while turn.is_under_way:
            if run := self._worker.find(turn):
                yield from run.watch(heartbeat_seconds(HEARTBEAT_SECONDS))
            relayed = self._stores.relay.read(turn) if turn.worker_id else None
            if (relayed and relayed.ended) or time.monotonic() >= next_read:
                self._stores.relay.request_reply(turn)
                try:
                    stored, last_read = self._stores.turns.get(self.session, turn.number), time.monotonic()
                    # It may have failed and been retried since the last read. This stream is of the failed attempt.
                    turn = stored if stored.attempt == turn.attempt else turn.failed(WORKER_LOST)
                except NotFound:
                    turn = replace(turn, status="cancelled")
                except StorageUnavailable as error:
                    if time.monotonic() - last_read > self._stores.leases.lease_seconds:
                        turn = turn.failed(error)
                next_read = time.monotonic() + SQL_POLL_SECONDS
            if turn.is_under_way:
                newest = max(filter(None, [turn, None if relayed and relayed.ended else relayed]), key=_progress)
                # If Redis has just been lost, SQL may be behind what was sent, and a call's state must not go back.
                yield newest.content if newest.revision >= revision else (), None
                revision = max(revision, newest.revision)
                time.sleep(RELAY_SECONDS)
        yield turn.content, turn


def _progress(state: Turn | RelayedTurn) -> tuple[int, Position]:
    return state.revision, end_of(state.content)


def _at_start(turn: Turn) -> Turn:
    return replace(
        turn,
        content=tuple(files_of(turn.content)),
        reply="",
        steps=(),
        status="queued" if turn.status == "queued" else "running",
        finish_reason=None,
        error=None,
        finished_at=None,
    )
