"""The pieces of a conversation that a prompt is built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

from chatsvc.domain.sessions import Summary

Side = Literal["message", "reply"]


@dataclass(frozen=True)
class HistoryTurn:
    """An earlier turn, as prompts use it. `tokens` counts its two texts, without the template's markers."""

    number: int
    message: str
    reply: str
    opening: bool = False
    tokens: int = 0


@dataclass(frozen=True)
class History:
    """What a session brings to its next prompt: the turns from number `start` on, and a summary of earlier ones."""

    start: int = 1
    turns: Sequence[HistoryTurn] = ()
    summary: Summary | None = None


@dataclass(frozen=True)
class Passage:
    """A recalled piece of an earlier turn: characters `start` to `end` of its message or its reply."""

    number: int
    side: Side
    start: int
    end: int
    day: date
    text: str


@dataclass(frozen=True)
class FollowUp:
    """What a second request for the same turn adds to the prompt: the reply so far, and what to do about it.

    With no `request`, a text prompt ends with `reply`, and the model continues from there.
    """

    reply: str
    request: str | None


@dataclass(frozen=True)
class PromptInputs:
    """Everything in a prompt that comes from the conversation."""

    message: str
    opening: bool = False  # the message is the input of the profile's `task`
    summary: Summary | None = None
    window: Sequence[HistoryTurn] = ()
    passages: Sequence[Passage] = ()
    follow_up: FollowUp | None = None
