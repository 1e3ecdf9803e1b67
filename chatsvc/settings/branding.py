"""The `[branding]` table."""

from pydantic import Field

from chatsvc.settings.section import Section


class BrandingSettings(Section):
    """The `[branding]` table, for the chat page and the widget."""

    name: str = Field("chatsvc", min_length=1, max_length=60)
    """Their title."""
    logo: str | None = Field(None, pattern=r"^(https?://[A-Za-z0-9.:-]+)?/\S*$")
    """The address of a square image."""
    color: str | None = Field(None, pattern="^#([0-9A-Fa-f]{3}){1,2}$")
    """Such as `#b4451f`. For text, it is made dark or light enough to be read."""
