"""How to write for one model and read its output: all that can be known without running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache

from chatsvc.domain import digest
from chatsvc.errors import InvalidRequest, SetupError
from chatsvc.models.hub import own_template
from chatsvc.models.tokenizers import Tokenizer
from chatsvc.prompts.extraction import ReplyRules
from chatsvc.prompts.frame import Frame
from chatsvc.prompts.markers import marker_pattern
from chatsvc.prompts.meter import Meter
from chatsvc.prompts.templates import MarkerTemplate, Template
from chatsvc.settings import ModelSettings, TemplateSettings


@dataclass(frozen=True)
class Dialect:
    tokenizer: Tokenizer
    template: Template | None  # None in chat mode
    fold_system: bool
    markers: str
    rules: ReplyRules
    meter: Meter

    @classmethod
    def of(cls, settings: ModelSettings, tokenizer: Tokenizer, templates: Mapping[str, TemplateSettings]) -> "Dialect":
        template = find_template(settings.template, templates) if settings.template else None
        # In chat mode, a hub tokenizer's own template is the best guess at what the server will write.
        spelled = template or (_own(tokenizer.name) if tokenizer.name.startswith("hf:") else None)
        if spelled:
            spelled = replace(spelled, implied_start=tokenizer.implied_start)
        rules = ReplyRules.of(template) if template else ReplyRules()
        if settings.stop is not None:
            rules = replace(rules, stop=(*(rules.stop if template else ()), *settings.stop))
        markers = [*tokenizer.control_tokens, *((*spelled.tags, *spelled.stop, *spelled.markers) if spelled else ())]
        return cls(
            tokenizer=tokenizer,
            template=spelled if template else None,
            fold_system=settings.fold_system or bool(spelled and not spelled.has_system_role),
            markers=marker_pattern(markers),
            rules=replace(rules, starts_thinking=rules.starts_thinking or settings.starts_thinking),
            meter=Meter(_remembering(tokenizer.count), spelled, start_tokens=int(bool(tokenizer.implied_start))),
        )

    def frame(self, system: str, day: date, task: str | None = None) -> Frame:
        return Frame(system, day, self.markers, self.template, self.fold_system, task)

    def counter_name(self, task: str | None) -> str:
        """Stored beside a turn's count. Defusing and a task text change what is counted, so they are part of it."""
        return f"{self.tokenizer.name}#{digest(f'{self.markers}{task}')[:6]}"


def _remembering(count: Callable[[str], int]) -> Callable[[str], int]:
    """A turn asks for the same few counts several times, and every turn asks for the system text's."""
    recent = lru_cache(maxsize=256)(count)
    return lambda text: recent(text) if len(text) < 8000 else count(text)


def find_template(name: str, templates: Mapping[str, TemplateSettings]) -> Template:
    if name in templates:
        return MarkerTemplate.from_settings(name, templates[name])
    if template := _own(name):
        return template
    raise SetupError(f"{name} comes with no chat template. Name one of: {', '.join(templates)}.")


def _own(name: str) -> Template | None:
    try:
        return own_template(name.removeprefix("hf:"))
    except InvalidRequest as error:
        raise SetupError(error.message) from None
