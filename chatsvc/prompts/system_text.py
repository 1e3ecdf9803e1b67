"""Renders a profile's system text: the operator's Jinja template, followed by any greeting, schema and instructions."""

from collections.abc import Mapping
from datetime import date
from types import SimpleNamespace
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chatsvc.domain.languages import in_language
from chatsvc.domain.text import repair_text
from chatsvc.prompts.markers import escape_markers
from chatsvc.prompts.reply_schema import schema_instruction
from chatsvc.settings import ProfileSettings

CLAIM_CHARS = 500
_SANDBOX = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)


class SystemText:
    """A compiled system text. Raises ValueError if the template's syntax is wrong."""

    def __init__(self, settings: ProfileSettings, markers: str) -> None:
        self._settings = settings
        self._markers = markers
        try:
            self._template = _SANDBOX.from_string(settings.system)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno}: {error.message}") from None

    def render(self, day: date, claims: Mapping[str, Any], instructions: str | None = None) -> str:
        """The text for one day and one user. Raises ValueError if the template uses a name that it may not."""
        settings = self._settings
        listed = {
            name: self._sanitise(claims[name]) if name in claims else jinja2.ChainableUndefined(name=name)
            for name in settings.claims
        }
        try:
            text = self._template.render(date=day, claims=SimpleNamespace(**listed), vars=settings.vars)
        except (jinja2.TemplateError, TypeError) as error:
            cause = str(error).replace("'types.SimpleNamespace object' has no attribute", "`claims` does not list")
            raise ValueError(cause.replace("'dict object' has no attribute", "`vars` has no")) from None
        paragraphs = [
            text.strip(),
            # The greeting is not sent as a first reply, because many templates require the user to speak first.
            settings.greeting and f'You opened the conversation by saying: "{in_language(settings.greeting)}"',
            settings.reply_schema and schema_instruction(settings.reply_schema),
            instructions and escape_markers(instructions, self._markers),
        ]
        return "\n\n".join(paragraph for paragraph in paragraphs if isinstance(paragraph, str) and paragraph)

    def _sanitise(self, claim: Any) -> Any:
        """Reduce each text in a JWT claim to one short line with no markers, since users often choose these."""
        if isinstance(claim, list):
            return [self._sanitise(item) for item in claim]
        if isinstance(claim, dict):
            return {self._sanitise(name): self._sanitise(value) for name, value in claim.items()}
        return (
            escape_markers(" ".join(repair_text(claim).split())[:CLAIM_CHARS], self._markers)
            if isinstance(claim, str)
            else claim
        )
