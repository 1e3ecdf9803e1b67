"""The events that webhooks report, and their deliveries. An event holds no text of the conversation."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, cast

from chatsvc.domain.sessions import Session
from chatsvc.domain.turns import Turn

EventType = Literal[
    "turn.completed",
    "turn.failed",
    "turn.cancelled",
    "turn.waiting",
    "feedback.given",
    "handover.requested",
    "handover.assigned",
    "handover.ended",
    "handover.missed",
    "handover.contact_left",
    "approval.expired",
    "budget.warning",
    "budget.exceeded",
]
DeliveryStatus = Literal["pending", "failed"]


class WebhookEvent(NamedTuple):
    """Something that has happened for a user, usually in one of their sessions."""

    type: EventType
    user: str
    data: dict[str, object]

    @classmethod
    def of_turn(cls, turn: Turn) -> "WebhookEvent":
        """The event for a turn that has ended or begun to wait."""
        data = {
            "session_id": turn.session_id,
            "turn": turn.number,
            "user": turn.user,
            "profile": turn.profile,
            "error": turn.error and turn.error.code,
            "handed_over": turn.handed_over,
            "author": turn.author,
            "awaits_staff": turn.awaits_staff,
        }
        return cls(cast(EventType, f"turn.{turn.status}"), turn.user, data)

    @classmethod
    def of_session(cls, kind: EventType, session: Session, **details: object) -> "WebhookEvent":
        """Any other event. Its `turn` is the session's latest, unless `details` has another."""
        own = {"session_id": session.id, "turn": session.turn_count or None, "user": session.user}
        return cls(kind, session.user, {**own, "profile": session.profile, **details})


@dataclass(frozen=True)
class Delivery:
    """An event that one receiver has not acknowledged yet."""

    id: str  # it is sent as `webhook-id`, with every attempt
    receiver: str  # see `WebhookSettings.key`
    url: str | None  # None if the settings no longer have the receiver
    type: EventType
    session_id: str | None
    created_at: datetime
    attempts: int
    next_attempt_at: datetime | None  # None once all its attempts have failed
    last_error: str | None
    body: str

    @property
    def status(self) -> DeliveryStatus:
        """Whether it will be tried again by itself."""
        return "pending" if self.next_attempt_at else "failed"
