"""What every kind of tool has in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from chatsvc.concurrency import Cancellation
from chatsvc.domain.languages import Localised
from chatsvc.domain.parts import Approver
from chatsvc.domain.tools import Invocation, Output, ToolDefinition
from chatsvc.prompts.json_schema import JsonSchema


class Unreachable(Exception):
    """The call was never sent. The message is for the model, so it holds no address."""


class NoAnswer(Exception):
    """The call was sent and no answer came, so it may have taken effect. The message is for the model."""


@dataclass(frozen=True)
class Tool:
    """A tool that one turn may call."""

    definition: ToolDefinition
    schema: JsonSchema
    # Sends the call at most once. Raises Unreachable, NoAnswer, Cancelled or DeadlineExceeded. It is None for a tool
    # that the caller runs.
    run: Callable[[Invocation, Cancellation], Output] | None = None
    approver: Approver | None = None
    idempotent: bool = False
    timeout_seconds: float = 0
    title: Localised | None = None
    is_private: bool = False
    forward_claims: Sequence[str] = ()
