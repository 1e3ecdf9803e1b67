"""The share of a turn that answers one request."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from chatsvc.domain.parts import Content, ToolCall, ToolResult, calls_of
from chatsvc.domain.turns import Failure, FinishReason, Turn, Usage
from chatsvc.web.context import view


@dataclass(frozen=True)
class Answer:
    """A turn's steps from `first_step` on, up to the next one that has calls for the client to run.

    The client sends their results in another request, so a turn with such calls has several answers.
    """

    turn: Turn
    first_step: int = 1

    @classmethod
    def for_caller(cls, turn: Turn, first_step: int = 1) -> Self:
        """The answer as the current request's caller may see it."""
        return cls(view().turn(turn), first_step)

    @cached_property
    def calls(self) -> list[ToolCall]:
        """The calls that it ends with, which the client is to run."""
        later = [call for call in calls_of(self.turn.content) if call.by_caller and call.step >= self.first_step]
        return [call for call in later if call.step == later[0].step]

    @property
    def last_step(self) -> int | None:
        """The number of its last step, or None if it reaches to the end of the turn."""
        return self.calls[0].step if self.calls else None

    @property
    def content(self) -> Content:
        """The parts of its steps."""
        return tuple(it for it in self.turn.content if self.first_step <= it.step <= (self.last_step or it.step))

    @property
    def usage(self) -> Usage:
        """The tokens of its steps."""
        return sum((step.usage for step in self.turn.steps[self.first_step - 1 : self.last_step]), Usage())

    @property
    def error(self) -> Failure | None:
        """The turn's error, unless that came after the client had answered the calls."""
        return self.turn.error if not self.calls or any(call.is_awaiting for call in self.calls) else None

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the model stopped, unless that was to make the calls."""
        return None if self.calls else self.turn.finish_reason

    @property
    def omitted(self) -> dict[str, object] | None:
        """What the model did not get whole, as the native API shows it, or None if it got everything."""
        omitted = self.turn.omitted
        return (
            {"turns": omitted.turns, "files": omitted.files} if omitted and (omitted.turns or omitted.files) else None
        )

    @property
    def notice(self) -> str | None:
        """See `Turn.notice`."""
        return None if self.calls else self.turn.notice

    @property
    def stand_in_reply(self) -> str:
        """See `Turn.stand_in_reply`. It is empty if there is none."""
        return "" if self.calls else self.turn.stand_in_reply or ""


def error_text(result: ToolResult) -> str:
    """What a call that failed gave. A private result has no text."""
    return "The call failed." if result.output is None else result.text
