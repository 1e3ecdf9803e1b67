"""The `[tools]` and `[mcp]` tables."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from chatsvc.domain.parts import Approver
from chatsvc.domain.tools import NO_PARAMETERS
from chatsvc.settings.section import (
    Headers,
    HttpUrl,
    LocalisedText,
    Section,
    Strings,
    Table,
    parse_json_text,
    parse_table_text,
)


class ToolSettings(Section):
    """A `[tools.NAME]` table: a tool that the service runs by posting to an address."""

    description: str = ""
    """Tells the model what the tool does, and when to use it."""
    title: LocalisedText | None = None
    """What users see in place of its name: a text, or a table by language."""
    parameters: Table = NO_PARAMETERS
    """The JSON Schema of its arguments."""
    url: HttpUrl
    """Where each call is posted."""
    headers: Headers = {}
    """Sent with each call."""
    approval: Approver | None = None
    """Each call waits until the `user` approves it, or until an `agent` of your staff does. Unset: it runs at once."""
    idempotent: bool = False
    """Running a call twice does no harm, so one whose outcome is not known may be run again."""
    private: bool = False
    """Its results are for the model and staff, and the user is not shown them."""
    forward_claims: Strings = []
    """Claims of the user's token that each call is sent. They are never stored, logged or shown to the model."""
    timeout_seconds: float = Field(30, gt=0, le=3600)
    """How long a call may take."""


class McpSettings(Section):
    """An `[mcp.NAME]` table: an MCP server, whose tools a profile gets by naming it."""

    url: HttpUrl | None = None
    """The server's Streamable HTTP endpoint."""
    headers: Headers = {}
    """Sent with each request to `url`."""
    command: Strings = []
    """In place of `url`, a program and its arguments. Each worker starts it, and talks to it over stdio."""
    env: Annotated[dict[str, SecretStr], BeforeValidator(parse_json_text)] = {}
    """Variables for `command`. Of the service's own, it gets only basic ones such as `PATH` and `HOME`."""
    tools: Strings = []
    """The server's tools to offer. Empty: all of them."""
    approval: Annotated[Approver | dict[str, Approver] | None, BeforeValidator(parse_table_text)] = None
    """`user` or `agent` if all of its tools need approval, or a table such as `{ refund = "user" }` for some."""
    idempotent: Strings = []
    """The tools whose calls may be run again. What the server says about its own tools is not trusted for this."""
    titles: Annotated[dict[str, LocalisedText], BeforeValidator(parse_json_text)] = {}
    """What users see in place of its tools' names. Unset: the server's own titles."""
    private: bool = False
    """Its tools' results are for the model and staff, and the user is not shown them."""
    forward_claims: Strings = []
    """Claims of the user's token that each call is sent. They are never stored, logged or shown to the model."""
    timeout_seconds: float = Field(30, gt=0, le=3600)
    """How long a call may take."""

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("should have either url or command")
        return self
