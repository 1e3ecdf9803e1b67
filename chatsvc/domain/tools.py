"""Tools as a model sees them, and a client's answers to their calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from chatsvc.domain.parts import Content, ToolCall, calls_of, next_step
from chatsvc.domain.quotes import Reference
from chatsvc.domain.text import digest

# The strictest rule among the model servers, which is OpenAI's.
TOOL_NAME = "[A-Za-z0-9_-]{1,64}"
MAX_TOOLS = 128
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
    """A decision on a call that needs one."""

    id: str
    approved: bool
    reason: str | None = None


@dataclass(frozen=True)
class Answers:
    """What a client brings to resume a turn."""

    results: Sequence[CallerResult] = ()
    approvals: Sequence[Approval] = ()
    idempotency_key: str | None = None
    staff_member: str | None = None  # set if they come from staff, and not from the session's user

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of the key and the answers, by which a repeat is recognised. With no key, there is none."""
        return digest(json.dumps(asdict(self), sort_keys=True)) if self.idempotency_key else None

    def step_after(self, content: Content) -> int:
        """The step that these answers lead to, in a turn with these parts. With no answers, it is the next."""
        ids = {it.id for it in self.results} | {it.id for it in self.approvals}
        return next_step([call for call in calls_of(content) if call.id in ids] or content)


class Invocation(NamedTuple):
    """A call, and whom it is for. The service says who the user is, and the model never does."""

    call: ToolCall
    user: str
    session_id: str
    turn: int
    backend_metadata: Mapping[str, Any]
    claims: Mapping[str, Any] = {}  # those of the caller's token that the tool is to get. They are never stored.


class Output(NamedTuple):
    """What a tool answered: any JSON value."""

    value: Any
    is_error: bool = False
    quotes: tuple[Reference, ...] = ()  # see `ToolResult`


@dataclass(frozen=True)
class ToolContext:
    """Whom a call is for. A Python tool gets it in any parameter of this type, which the model does not see.

    `call_id` is the same if an idempotent call is run again. `claims` has those of the tool's `forward_claims` that the
    user's token has. It is empty if the call runs with no request of the user's, as after a decision by staff.
    """

    user: str
    session_id: str
    turn: int
    call_id: str
    backend_metadata: Mapping[str, Any]
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False)


class ToolError(Exception):
    """Raise it in a Python tool to tell the model why the call did nothing. The user sees the message too, unless the
    tool is private.
    """
