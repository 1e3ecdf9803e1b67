"""Extracts the reply from a model's output, without role tags or reasoning, however the output is split into chunks."""

import re
from dataclasses import dataclass
from functools import cached_property

from chatsvc.domain.text import repair_text
from chatsvc.prompts.templates import Template

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ReplyRules:
    """The tags that may open a reply and the strings that end it. The defaults are those for chat mode."""

    openers: tuple[str, ...] = ("<|assistant|>", "<|im_start|>assistant")
    stop: tuple[str, ...] = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|im_start|>", "<|im_end|>")
    starts_thinking: bool = False

    @classmethod
    def of(cls, template: Template) -> "ReplyRules":
        """The rules for the output of a model that is prompted with `template`."""
        tag = template.assistant_tag
        # A template may open the reasoning block itself, or write an empty one.
        opener = tag.partition(THINK)[0].strip()
        # A bare word such as `Assistant:` is a tag only at the start of a line, which the stop strings cover.
        ends = [opener] if opener in template.tags else []
        return cls((opener,) if opener else (), tuple(dict.fromkeys([*template.stop, *ends])), tag.endswith(THINK))

    @cached_property
    def boundary(self) -> re.Pattern[str]:
        """Matches a whole stop string, as group 1, or the beginning of one at the end of the text."""
        beginnings = sorted({stop[:size] for stop in self.stop for size in range(1, len(stop))})
        whole, begun = ("|".join(map(re.escape, options)) or "(?!)" for options in (self.stop, beginnings))
        return re.compile(rf"({whole})|(?:{begun})\Z")


class ReplyExtractor:
    """Extracts a reply from a stream. It holds text back for as long as that might turn out to be part of a tag."""

    def __init__(self, rules: ReplyRules) -> None:
        self._rules = rules
        self._started = False
        self._spaces = ""
        self._pending = ""
        self._half_pair = ""
        self._echo = ""
        self._at_start = True
        self._thinking = rules.starts_thinking
        self.stopped = False

    def expect_echo(self, prompt: str) -> None:
        """Remove `prompt` from the output, if the output starts with exactly that."""
        self._echo = prompt

    def restart(self) -> None:
        """Prepare for a new message that continues the same reply, and may have its own tag and reasoning."""
        self._at_start, self._thinking = True, self._rules.starts_thinking

    @property
    def held(self) -> str:
        """The output that has been held back so far."""
        return self._spaces + self._pending

    def feed(self, chunk: str) -> str:
        """Take the next chunk of output, and return the text that is now certain to be part of the reply."""
        chunk, self._half_pair = self._half_pair + chunk, ""
        if "\ud800" <= chunk[-1:] <= "\udbff":
            chunk, self._half_pair = chunk[:-1], chunk[-1]
        return self._advance(repair_text(chunk), final=False)

    def finish(self) -> str:
        """End the output, and return the text that was held back and did not become a tag."""
        return self._advance(repair_text(self._half_pair), final=True)

    def _advance(self, text: str, *, final: bool) -> str:
        if self.stopped:
            return ""
        self._pending += text
        if (self._echo and not self._skip_echo(final)) or (self._at_start and not self._skip_opening(final)):
            return ""
        return self._trimmed(self._take_certain(final))

    def _skip_echo(self, final: bool) -> bool:
        if not final and len(self._pending) < len(self._echo) and self._echo.startswith(self._pending):
            return False
        self._pending, self._echo = self._pending.removeprefix(self._echo), ""
        return True

    def _skip_opening(self, final: bool) -> bool:
        """Drop the opening tags and the reasoning. Returns False while it is not yet clear where they end."""
        tags = (*self._rules.openers, THINK)
        while True:
            if self._thinking:
                _, closed, rest = self._pending.partition(END_THINK)
                if not closed:
                    self._pending = self._pending[-len(END_THINK) :]
                    return False
                self._pending, self._thinking = rest, False
            head = self._pending.lstrip()
            if tag := next((tag for tag in tags if head.startswith(tag)), None):
                self._pending, self._thinking = head.removeprefix(tag), tag == THINK
            elif not final and any(tag.startswith(head) for tag in tags):
                return False
            else:
                self._at_start = False
                return True

    def _take_certain(self, final: bool) -> str:
        text = self._pending
        found = self._rules.boundary.search(text)
        while final and found and found[1] is None:
            found = self._rules.boundary.search(text, found.start() + 1)
        end = found.start() if found else len(text)
        self.stopped = found is not None and found[1] is not None
        self._pending = text[end:]
        return text[:end]

    def _trimmed(self, text: str) -> str:
        text = self._spaces + text if self._started else text.lstrip()
        kept = text.rstrip()
        self._spaces = text[len(kept) :]
        self._started = self._started or bool(kept)
        return kept


def extract_reply(output: str, rules: ReplyRules) -> str:
    """The reply in a model's whole output."""
    extractor = ReplyExtractor(rules)
    return extractor.feed(output) + extractor.finish()


def extract_from_transcript(transcript: str, rules: ReplyRules) -> str:
    """The reply after a transcript's last assistant tag. Text with no tag is the reply."""
    start = 0
    for opener in rules.openers:
        line_start = "(?m)^" if f"\n{opener}" in rules.stop else ""
        start = max([start, *(found.end() for found in re.finditer(line_start + re.escape(opener), transcript))])
    return extract_reply(transcript[start:], rules)
