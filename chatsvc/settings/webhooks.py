"""The `[[webhooks]]` tables."""

from typing import Annotated, get_args
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field

from chatsvc.domain.text import digest
from chatsvc.domain.webhooks import EventType
from chatsvc.settings.section import Headers, HttpUrl, Section, parse_json_text


class WebhookSettings(Section):
    """A `[[webhooks]]` table: a receiver of events."""

    url: HttpUrl
    """Where each event is posted."""
    events: Annotated[list[EventType], BeforeValidator(parse_json_text)] = list(get_args(EventType))
    """The events that it gets."""
    headers: Headers = {}
    """Sent with each event."""
    timeout_seconds: float = Field(15, gt=0, le=300)
    """How long the receiver has to answer."""
    attempts: int = Field(36, ge=1)
    """How often an event is sent before it counts as failed. The waits double from 2 seconds to an hour, so the default
    lasts for a day."""

    @property
    def key(self) -> str:
        """What deliveries know the receiver by. It stays the same if only a password or a query in the URL changes."""
        return digest(self.address)[:8]

    @property
    def address(self) -> str:
        """The URL without its password and its query."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
