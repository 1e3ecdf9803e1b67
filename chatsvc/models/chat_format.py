"""How to write prompts for one model and read its output. None of this needs the model to be running."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache

from chatsvc.concurrency import pause
from chatsvc.domain.errors import InvalidRequest, SetupError
from chatsvc.domain.text import digest
from chatsvc.models.hub import own_template
from chatsvc.models.tokenizers import Tokenizer
from chatsvc.prompts.counting import TokenCounter
from chatsvc.prompts.extraction import ReplyRules
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.markers import marker_pattern
from chatsvc.prompts.templates import MarkerTemplate, Template
from chatsvc.settings import ModelSettings, Settings, TemplateSettings

COUNT_PIECE_CHARS = 50_000
COUNT_VERSION = 2  # raise this when a change makes the stored counts of turns wrong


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
    def from_settings(cls, model: ModelSettings, tokenizer: Tokenizer, settings: Settings) -> "ChatFormat":
        """Work out a model's chat format from its settings and its tokenizer."""
        template = find_template(model.template, settings.templates) if model.template else None
        # In chat mode, a hub tokenizer's own template is the best guess at the one that the server uses.
        effective = template or (_hub_template(tokenizer.name) if tokenizer.name.startswith("hf:") else None)
        if effective:
            effective = replace(effective, implied_start=tokenizer.implied_start)
        rules = ReplyRules.of(template) if template else ReplyRules()
        if model.stop is not None:
            rules = replace(rules, stop=(*(rules.stop if template else ()), *model.stop), stop_may_be_quoted=False)
        rules = replace(
            rules,
            starts_thinking=rules.starts_thinking or model.starts_thinking,
            family_markers=tuple(settings.servers.markers.values()),
        )
        markers = [
            *tokenizer.control_tokens,
            *((*effective.tags, *effective.stop, *effective.markers) if effective else ()),
        ]
        return cls(
            tokenizer=tokenizer,
            template=effective if template else None,
            fold_system=model.fold_system or bool(effective and not effective.has_system_role),
            markers=marker_pattern(markers, tokenizer.added_tokens_of(model.name)),
            reply_rules=rules,
            counter=TokenCounter(_cached(tokenizer.count), effective, start_tokens=int(bool(tokenizer.implied_start))),
        )

    def prompt_format(
        self, system: str, day: date, task: str | None = None, refusal_patterns: tuple[str, ...] = ()
    ) -> PromptFormat:
        """The format of prompts for this model that have this system text."""
        return PromptFormat(
            system, day, self.markers, self.template, self.fold_system, task, refusal_patterns=refusal_patterns
        )

    def counter_name(self, task: str | None, refusal_patterns: tuple[str, ...]) -> str:
        """The name that is stored beside a turn's token count, to tell whether the count still holds.

        Escaping, a task and refusal patterns change the text that is counted, so the name covers those too.
        """
        wording = f"{COUNT_VERSION}{self.markers}{task}{''.join(refusal_patterns)}"
        return f"{self.tokenizer.name}#{digest(wording)[:6]}"


def _cached(count: Callable[[str], int]) -> Callable[[str], int]:
    """Cache the counts of short texts, since a turn counts some several times and all count the system text."""
    recent = lru_cache(maxsize=256)(count)

    def count_text(text: str) -> int:
        if len(text) < 8000:
            return recent(text)
        # Counting blocks the worker, so a huge text is counted in pieces. That errs high by about a token for each.
        tokens = 0
        for start in range(0, len(text), COUNT_PIECE_CHARS):
            pause()
            tokens += count(text[start : start + COUNT_PIECE_CHARS])
        return tokens

    return count_text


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
