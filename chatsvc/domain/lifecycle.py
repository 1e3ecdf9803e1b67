"""The life of a turn: its statuses, the transitions between them, and what each status means for the conversation.

    queued     It waits behind another turn of its session.
    running    A worker holds its lease, and is asking the model or running tools. A session has one at most.
    waiting    It has called a tool, and needs a result or an approval. No worker holds it.
    completed  The model has answered, or a person had the session and no model was to.
    cancelled  It was stopped, or closed while it was queued or waiting. It keeps what it had so far.
    failed     The model, the worker or the database failed. It too keeps what it had, and may be claimed again.

`storage/turns/writes.py` carries the transitions out. Each raises the turn's `revision` and names the one that it
expects, so of several that race, one takes effect. Its effects are in the same transaction, and happen only if it does:
the ledger, the quota and the session's change counter, and, once the turn stops running, its search entry and its
webhook.

A completed or cancelled turn never changes its status. It can still be rated, be superseded by an edit, be selected
again, have a deferred request settled, and lose an item that is deleted. A failed turn that is cancelled stays failed,
and is claimed no more.
Imports and forks add completed turns. A turn that was exported while it was running is restored as failed.
"""

from typing import Literal, NamedTuple, Protocol

TurnStatus = Literal["queued", "running", "waiting", "completed", "cancelled", "failed"]


class Transition(NamedTuple):
    """A kind of write to a turn. `guard` says what must hold besides its revision."""

    sources: tuple[TurnStatus | None, ...]
    targets: tuple[TurnStatus, ...]
    guard: str

    def require(self, before: TurnStatus | None, after: TurnStatus) -> None:
        """Raise AssertionError if this transition does not lead from the one status to the other."""
        assert before in self.sources, f"it cannot start from {before}"
        assert after in self.targets, f"it cannot lead to {after}"


BEGIN = Transition((None,), ("running", "queued"), "The user is within their limits, and the number is free.")
CLAIM = Transition(("queued", "waiting", "failed"), ("running",), "It is not cancelled, and no later turn has begun.")
CHECKPOINT = Transition(("running",), ("running",), "The worker holds the lease.")
SUSPEND = Transition(("running",), ("waiting",), "The worker holds the lease.")
FINISH = Transition(("running",), ("completed", "cancelled", "failed"), "The worker holds the lease.")
# Completed: a person has the session, or the conversation has gone on and each call has a result or is deferred.
# Failed: it was queued, and the limits or the settings no longer allow it.
CLOSE = Transition(("queued", "waiting"), ("completed", "cancelled", "failed"), "No worker has claimed it.")
EXPIRE = Transition(("running",), ("failed",), "The lease has run out.")

# A session has at most one turn that is open, which a unique index enforces.
IS_OPEN = "status = 'running' OR status = 'waiting'"


class TurnFacts(Protocol):
    """What the predicates need to know of a turn. Each is also a column of its row."""

    @property
    def status(self) -> TurnStatus:
        """See above."""

    @property
    def used_tools(self) -> bool:
        """It has called a tool."""

    @property
    def withdrawn(self) -> bool:
        """It has ended as if it had never been asked for."""

    @property
    def superseded_by(self) -> int | None:
        """The edit that took it out of the conversation."""

    @property
    def message_stays(self) -> bool:
        """If it fails, later prompts are still to hold its message.

        It is false from the start for an edit, and for a client that resends its history or uses the Responses API,
        since those have their own record. It is cleared by an error that is not transient, by a later turn with the
        same message, and by the message's deletion.
        """

    @property
    def is_cut_off(self) -> bool:
        """Its reply ended at the length limit. This one has no column, and neither has the next."""

    @property
    def may_go_on_later(self) -> bool:
        """A later turn may take it up."""


# Where queries need a predicate, its form in SQL follows it.
# Partial indexes repeat some of those, so they must keep their wording.


def took_effect(turn: TurnFacts) -> bool:
    """It has ended, and is part of the conversation or was so until an edit. A call counts even if the turn failed."""
    return (
        turn.used_tools if turn.status == "failed" else turn.status in ("completed", "cancelled") and not turn.withdrawn
    )


TOOK_EFFECT = "(status IN ('completed', 'cancelled') AND NOT withdrawn OR status = 'failed' AND used_tools)"


def is_usable(turn: TurnFacts) -> bool:
    """It is part of the conversation now."""
    return took_effect(turn) and turn.superseded_by is None


IS_USABLE = f"({TOOK_EFFECT} AND superseded_by IS NULL)"
IS_DISCARDED = "superseded_by IS NOT NULL OR withdrawn OR (status = 'failed' AND NOT used_tools)"


def is_in_prompts(turn: TurnFacts) -> bool:
    """Later prompts hold it. Of a failed turn with no call they hold the message, so that "go on" makes sense."""
    return (took_effect(turn) or (turn.status == "failed" and turn.message_stays)) and turn.superseded_by is None


WAS_IN_PROMPTS = f"({TOOK_EFFECT} OR status = 'failed' AND message_stays)"  # on its own branch
IS_IN_PROMPTS = f"({WAS_IN_PROMPTS} AND superseded_by IS NULL)"

# A turn that says what a deleted memory said is forgotten: whole, or only its reply with its tool calls. The digest,
# recall and searches quote what prompts may hold, less what is forgotten.
Forgotten = Literal["turn", "reply"]
IS_REMEMBERED = "COALESCE(forgotten, '') <> 'turn'"
IS_QUOTABLE = f"({IS_IN_PROMPTS} AND {IS_REMEMBERED})"
HAS_QUOTABLE_REPLY = f"({TOOK_EFFECT} AND forgotten IS NULL)"


def is_final_for_key(status: TurnStatus, used_tools: bool) -> bool:
    """A repeat of its request gets this turn, and makes no new one. A failed turn with no call frees its key."""
    return status != "failed" or used_tools


HOLDS_KEY = "idempotency_key IS NOT NULL AND (status <> 'failed' OR used_tools)"


def is_under_way(turn: TurnFacts) -> bool:
    """It will go on with no word from the client."""
    return turn.status in ("queued", "running")


def keeps_options(turn: TurnFacts) -> bool:
    """It may go on with no new request to bring its options."""
    has_ended = turn.status not in ("queued", "running", "waiting")
    return not has_ended or (turn.status == "failed" and turn.used_tools) or turn.is_cut_off or turn.may_go_on_later
