"""A profile's system text: the operator's Jinja template, and our additions for greetings and schemas."""

import json
from collections.abc import Mapping
from datetime import date
from types import SimpleNamespace
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chatsvc.prompts.markers import defuse
from chatsvc.settings import ProfileSettings
from chatsvc.text import repaired

CLAIM_CHARS = 500
_SANDBOX = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)


class SystemText:
    """Raises ValueError where the template is faulty or uses a name that it may not."""

    def __init__(self, settings: ProfileSettings, markers: str) -> None:
        self._settings = settings
        self._markers = markers
        try:
            self._template = _SANDBOX.from_string(settings.system)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno}: {error.message}") from None

    def render(self, day: date, claims: Mapping[str, Any], instructions: str | None = None) -> str:
        settings = self._settings
        listed = {
            name: self._as_text(claims[name]) if name in claims else jinja2.ChainableUndefined(name=name)
            for name in settings.claims
        }
        try:
            text = self._template.render(date=day, claims=SimpleNamespace(**listed), vars=settings.vars)
        except (jinja2.TemplateError, TypeError) as error:
            cause = str(error).replace("'types.SimpleNamespace object' has no attribute", "`claims` does not list")
            raise ValueError(cause.replace("'dict object' has no attribute", "`vars` has no")) from None
        paragraphs = [
            text.strip(),
            # Said here, not as a first reply, because many templates insist that the user speaks first.
            settings.greeting and f'You opened the conversation by saying: "{settings.greeting}"',
            settings.reply_schema
            and f"Answer with JSON alone, meeting this schema: {json.dumps(settings.reply_schema, ensure_ascii=False)}",
            instructions and defuse(instructions, self._markers),
        ]
        return "\n\n".join(paragraph for paragraph in paragraphs if isinstance(paragraph, str) and paragraph)

    def _as_text(self, claim: Any) -> Any:
        """Users often choose their own claims, such as a name, so each stays one short line with no marker."""
        if isinstance(claim, list):
            return [self._as_text(item) for item in claim]
        if isinstance(claim, dict):
            return {self._as_text(name): self._as_text(value) for name, value in claim.items()}
        return (
            defuse(" ".join(repaired(claim).split())[:CLAIM_CHARS], self._markers) if isinstance(claim, str) else claim
        )
