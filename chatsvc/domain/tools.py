"""Tools as a model sees them, and a client's answers to their calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# The strictest rule among the model servers, which is OpenAI's.
TOOL_NAME = "[A-Za-z0-9_-]{1,64}"
NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ToolDefinition:
    """What a model is told about a tool. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class CallerResult:
    """The result of a call that the client has run."""

    id: str
    output: Any
    is_error: bool = False


@dataclass(frozen=True)
class Approval:
    """The user's decision on a call that needs one."""

    id: str
    approved: bool
    reason: str | None = None


@dataclass(frozen=True)
class Answers:
    """What a client brings to resume a turn."""

    results: Sequence[CallerResult] = ()
    approvals: Sequence[Approval] = ()
    idempotency_key: str | None = None
