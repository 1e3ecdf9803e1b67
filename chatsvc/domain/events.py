"""The events of a turn's stream. Every protocol translates these into its own."""

from dataclasses import dataclass

from chatsvc.domain.turns import Turn


@dataclass(frozen=True)
class Start:
    """The message is stored, and the turn is running."""

    turn: Turn


@dataclass(frozen=True)
class Delta:
    """More text of the reply."""

    text: str
    end: int  # the offset in the reply just after `text`, in code points


@dataclass(frozen=True)
class Heartbeat:
    """Nothing has happened for a while. Sending this keeps proxies from closing the connection."""


@dataclass(frozen=True)
class Done:
    """The turn has ended, with whatever status. It is the last event."""

    turn: Turn


Event = Start | Delta | Heartbeat | Done
