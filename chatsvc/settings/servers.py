"""The `[servers]` table: what is known about model servers. `config/servers.toml` has the shipped entries."""

import re
import tomllib
from functools import cache
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from chatsvc.resources import packaged_folder
from chatsvc.settings.section import Section, Strings, Table


def _compile(pattern: object) -> object:
    if not isinstance(pattern, str):
        return pattern
    try:
        return re.compile(pattern or "(?!)", re.IGNORECASE | re.DOTALL)  # an empty pattern switches its entry off
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None


def _require_one_group(pattern: re.Pattern[str]) -> re.Pattern[str]:
    if pattern.groups != 1 and pattern.pattern != "(?!)":
        raise ValueError("should have one group, which matches the number")
    return pattern


ErrorPattern = Annotated[re.Pattern[str], BeforeValidator(_compile)]
NumberPattern = Annotated[ErrorPattern, AfterValidator(_require_one_group)]


class Adaptation(Section):
    """A change to make to requests once a server has refused one in certain words."""

    pattern: ErrorPattern
    """What the server's error says."""
    omit: str | None = None
    """A parameter to leave out. `cache_hints` stands for all breakpoints and the cache key."""
    once: bool = False
    """The refusal is of one request's own values. A later request loses `omit` only if it has the same value."""
    set: Table = {}
    """Values to put into the request, each under a path such as `"response_format.json_schema.strict"`."""
    set_on_calls: Table = {}
    """Values to put into each message that has tool calls and lacks them."""
    set_on_replies: Table = {}
    """Values to put into each of the assistant's messages in which they are missing or empty."""
    set_on_each_call: Table = {}
    """Values to put into each tool call that lacks them."""
    when_sent: str | None = None
    """Change only the requests that have this parameter."""


class MarkerSettings(Section):
    """The markers that one model family writes around its reasoning and its reply."""

    reasoning: Annotated[Strings, Field(min_length=2, max_length=2)] | None = None
    """The markers that open and close the reasoning."""
    before_reply: Strings = []
    """Markers to drop from the start of the reply."""
    after_reply: Strings = []
    """Markers that end the reply."""


class ServerSettings(Section):
    """The `[servers]` table. Each of its own tables has named entries, so that an operator's merge with ours."""

    overflow: dict[str, ErrorPattern]
    """Patterns of an error that says the prompt is too long."""
    real_window: dict[str, NumberPattern]
    """Patterns whose group gives the model's window, in such an error. Later prompts are made to fit it."""
    max_reply: dict[str, NumberPattern]
    """Patterns whose group gives the largest cap on a reply, in an error that refuses a larger one."""
    unsupported_parameter: dict[str, ErrorPattern]
    """Patterns of an error that refuses a parameter which it names. The request is sent again without that one."""
    adaptations: dict[str, Adaptation]
    """Other changes to make to a request that was refused."""
    no_tools: dict[str, ErrorPattern]
    """Patterns of an error that says the model cannot call tools."""
    no_images: dict[str, ErrorPattern]
    """Patterns of an error that says the model cannot read images."""
    throttled: dict[str, ErrorPattern]
    """Patterns of a rate limit that clears within a minute, even if the error also matches `permanent`."""
    permanent: dict[str, ErrorPattern]
    """Patterns of an error that is not worth retrying, whatever its status."""
    retry_delay: dict[str, NumberPattern]
    """Patterns whose group gives the seconds to wait before a retry."""
    hosted_only: dict[str, ErrorPattern]
    """For a provider in the table of hosted models, the pattern of the names that nobody else can run."""
    calls_as_text: dict[str, ErrorPattern]
    """Patterns of a whole reply that is a tool call which the server did not recognise. `{name}` is a tool's name."""
    finish_reasons: dict[str, Literal["stop", "length", "content_filter", "error"]]
    """What each finish reason means, by its name in lower case."""
    markers: dict[str, MarkerSettings]
    """The markers of each model family."""


@cache
def shipped_server_settings() -> ServerSettings:
    """The entries that come with chatsvc, without an operator's."""
    text = (packaged_folder("config") / "servers.toml").read_text(encoding="utf-8")
    return ServerSettings.model_validate(tomllib.loads(text)["servers"])
