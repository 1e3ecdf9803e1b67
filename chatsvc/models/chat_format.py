"""How to write prompts for one model and read its output. None of this needs the model to be running."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache

from chatsvc.domain.errors import InvalidRequest, SetupError
from chatsvc.domain.text import digest
from chatsvc.models.hub import own_template
from chatsvc.models.tokenizers import Tokenizer
from chatsvc.prompts.counting import TokenCounter
from chatsvc.prompts.extraction import ReplyRules
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.markers import marker_pattern
from chatsvc.prompts.templates import MarkerTemplate, Template
from chatsvc.settings import ModelSettings, TemplateSettings


@dataclass(frozen=True)
class ChatFormat:
    """A model's template, tokenizer and markers, and the rules for finding the reply in its output."""

    tokenizer: Tokenizer
    template: Template | None  # None in chat mode
    fold_system: bool
    markers: str
    reply_rules: ReplyRules
    counter: TokenCounter

    @classmethod
    def from_settings(
        cls, settings: ModelSettings, tokenizer: Tokenizer, templates: Mapping[str, TemplateSettings]
    ) -> "ChatFormat":
        """Work out a model's chat format from its settings and its tokenizer."""
        template = find_template(settings.template, templates) if settings.template else None
        # In chat mode, a hub tokenizer's own template is the best guess at the one that the server uses.
        effective = template or (_hub_template(tokenizer.name) if tokenizer.name.startswith("hf:") else None)
        if effective:
            effective = replace(effective, implied_start=tokenizer.implied_start)
        rules = ReplyRules.of(template) if template else ReplyRules()
        if settings.stop is not None:
            rules = replace(rules, stop=(*(rules.stop if template else ()), *settings.stop))
        markers = [
            *tokenizer.control_tokens,
            *((*effective.tags, *effective.stop, *effective.markers) if effective else ()),
        ]
        return cls(
            tokenizer=tokenizer,
            template=effective if template else None,
            fold_system=settings.fold_system or bool(effective and not effective.has_system_role),
            markers=marker_pattern(markers),
            reply_rules=replace(rules, starts_thinking=rules.starts_thinking or settings.starts_thinking),
            counter=TokenCounter(_cached(tokenizer.count), effective, start_tokens=int(bool(tokenizer.implied_start))),
        )

    def prompt_format(self, system: str, day: date, task: str | None = None) -> PromptFormat:
        """The format of prompts for this model that have this system text."""
        return PromptFormat(system, day, self.markers, self.template, self.fold_system, task)

    def counter_name(self, task: str | None) -> str:
        """The name that is stored beside a turn's token count, to tell whether the count still holds.

        Escaping and a task change the text that is counted, so the name covers those as well as the tokenizer.
        """
        return f"{self.tokenizer.name}#{digest(f'{self.markers}{task}')[:6]}"


def _cached(count: Callable[[str], int]) -> Callable[[str], int]:
    """Cache the counts of short texts, since a turn counts some several times and all count the system text."""
    recent = lru_cache(maxsize=256)(count)
    return lambda text: recent(text) if len(text) < 8000 else count(text)


def find_template(name: str, templates: Mapping[str, TemplateSettings]) -> Template:
    """The template with this name in the settings, or that of the hub model `hf:NAME`. Raises SetupError."""
    if name in templates:
        return MarkerTemplate.from_settings(name, templates[name])
    if template := _hub_template(name):
        return template
    raise SetupError(f"{name} comes with no chat template. Name one of: {', '.join(templates)}.")


def _hub_template(name: str) -> Template | None:
    try:
        return own_template(name.removeprefix("hf:"))
    except InvalidRequest as error:
        raise SetupError(error.message) from None
