"""Templates: how a model family writes a conversation as one text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache, cached_property
from typing import Any, Literal, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.messages import Message
from chatsvc.settings import TemplateSettings

SLOT = "{content}"
_TAG = re.compile(r"<<?[^\s<>]{1,64}>>?|\[/?[A-Z_]{2,32}\]")
_PROBE_DAY = date(2000, 1, 1)


@dataclass(frozen=True, kw_only=True)
class BaseTemplate:
    """What the two kinds of template share. Their fields are stored as JSON, within a PromptFormat."""

    name: str
    stop: tuple[str, ...]
    markers: tuple[str, ...] = ()
    # A start token that the server's tokenizer adds by itself. It is left out of the text, or it would be doubled.
    implied_start: str = ""

    def render(self, messages: Sequence[Message], day: date) -> str:
        """The prompt for `messages`, ending where the reply begins."""
        return self._render(messages, day).removeprefix(self.implied_start)

    def _render(self, messages: Sequence[Message], day: date) -> str:
        raise NotImplementedError

    @cached_property
    def has_system_role(self) -> bool:
        """Whether the template can render a system message."""
        try:
            return "§S" in self.render([Message("system", "§S"), Message("user", "§Q")], _PROBE_DAY)
        except InvalidRequest:
            return False

    @cached_property
    def sample(self) -> str:
        """A short conversation in this template, in which `§` and a letter stand for each text."""
        system = [Message("system", "§S")] if self.has_system_role else []
        turns = [Message("user", "§Q"), Message("assistant", "§A"), Message("user", "§R")]
        return self.render([*system, *turns], _PROBE_DAY)

    @cached_property
    def tags(self) -> tuple[str, ...]:
        """The control markers that the template writes, such as `<|im_start|>`."""
        return tuple(dict.fromkeys(_TAG.findall(self.sample)))

    @cached_property
    def after_reply(self) -> str:
        """What the template writes between a reply and the next message."""
        return self.sample.partition("§A")[2].partition("§R")[0]

    @cached_property
    def assistant_tag(self) -> str:
        """What the template writes just before a reply, without the marker that ends the user's message."""
        tail = self.sample.partition("§R")[2].strip()
        return next((tail.removeprefix(end).strip() for end in self.stop if tail.startswith(end) and tail != end), tail)


@dataclass(frozen=True, kw_only=True)
class MarkerTemplate(BaseTemplate):
    """A template that is given as strings in the settings. `TemplateSettings` describes each field."""

    kind: Literal["markers"] = "markers"
    start: str
    system: str | None
    heading: str
    user: str
    assistant: str
    separator: str
    generation: str

    @classmethod
    def from_settings(cls, name: str, settings: TemplateSettings) -> "MarkerTemplate":
        """The template that a `[templates.NAME]` section defines."""
        strings = settings.model_dump(exclude={"stop", "markers"})
        return cls(name=name, stop=tuple(settings.stop), markers=tuple(settings.markers), **strings)

    def _render(self, messages: Sequence[Message], day: date) -> str:
        system = "".join((self.system or "").replace(SLOT, m.content) for m in messages if m.role == "system")
        blocks = [getattr(self, m.role).replace(SLOT, m.content) for m in messages if m.role != "system"]
        return f"{self.start}{system}{self.heading}{self.separator.join(blocks)}{self.generation}"


@dataclass(frozen=True, kw_only=True)
class JinjaTemplate(BaseTemplate):
    """A model's own chat template, run in a sandbox."""

    kind: Literal["jinja"] = "jinja"
    source: str
    bos_token: str = ""
    eos_token: str = ""

    def _render(self, messages: Sequence[Message], day: date) -> str:
        try:
            return _compiled(self.source).render(
                messages=[{"role": m.role, "content": m.content} for m in messages],
                add_generation_prompt=True,
                bos_token=self.bos_token,
                eos_token=self.eos_token,
                strftime_now=day.strftime,
            )
        except jinja2.TemplateError as error:
            raise InvalidRequest(f"The template {self.name} refuses this conversation: {error}") from None


Template = MarkerTemplate | JinjaTemplate


def fold_system(messages: Sequence[Message]) -> list[Message]:
    """Move a leading system message into the first user message, for a model that has no system role."""
    if not messages or messages[0].role != "system":
        return list(messages)
    system, *rest = messages
    if rest and rest[0].role == "user":
        return [rest[0]._replace(content=f"{system.content}\n\n{rest[0].content}"), *rest[1:]]
    return [Message("user", system.content), *rest]


@cache
def _compiled(source: str) -> jinja2.Template:
    # Chat templates are written for these options and helpers.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox.from_string(
        re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source), {"raise_exception": _raise_template_error}
    )


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
