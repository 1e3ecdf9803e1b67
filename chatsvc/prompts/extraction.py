"""Extracts the reply from a model's output, without role tags or reasoning, however the output is split into chunks."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from chatsvc.domain.text import repair_text
from chatsvc.prompts.scanning import MarkerScanner
from chatsvc.prompts.templates import Template
from chatsvc.settings.servers import MarkerSettings, shipped_server_settings

THINK = "<think>"


def _shipped_markers() -> tuple[MarkerSettings, ...]:
    return tuple(shipped_server_settings().markers.values())


@dataclass(frozen=True)
class ReplyRules:
    """The tags that may open a reply and the strings that end it. The defaults are those for chat mode."""

    openers: tuple[str, ...] = ("<|assistant|>", "<|im_start|>assistant")
    stop: tuple[str, ...] = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|im_start|>", "<|im_end|>")
    starts_thinking: bool = False
    # Whether a stop string that is quoted as code is part of the reply. That suits strings that the server is not sent.
    stop_may_be_quoted: bool = True
    family_markers: tuple[MarkerSettings, ...] = field(default_factory=_shipped_markers, hash=False)
    callers_stop: tuple[str, ...] = ()  # these end the reply wherever they stand

    @classmethod
    def of(cls, template: Template) -> "ReplyRules":
        """The rules for the output of a model that is prompted with `template`."""
        tag = template.assistant_tag
        # A template may open the reasoning block itself, or write an empty one.
        opener = tag.partition(THINK)[0].strip()
        # A bare word such as `Assistant:` is a tag only at the start of a line, which the stop strings cover.
        ends = [opener] if opener in template.tags else []
        stop = tuple(dict.fromkeys([*template.stop, *ends]))
        return cls((opener,) if opener else (), stop, tag.endswith(THINK), stop_may_be_quoted=False)

    @cached_property
    def reasoning_ends(self) -> dict[str, str]:
        """For each marker that opens reasoning, the one that closes it."""
        return {it.reasoning[0]: it.reasoning[1] for it in self.family_markers if it.reasoning}

    @cached_property
    def leading_markers(self) -> tuple[str, ...]:
        """Everything that may come before the reply's first word."""
        return (*self.openers, *self.reasoning_ends, *(tag for it in self.family_markers for tag in it.before_reply))

    @cached_property
    def reply_ends(self) -> tuple[str, ...]:
        """Everything that ends the reply."""
        return (*self.stop, *self.callers_stop, *(tag for it in self.family_markers for tag in it.after_reply))

    @cached_property
    def quotable_ends(self) -> frozenset[str]:
        """Those that are part of the reply if they are quoted as code."""
        return frozenset(self.reply_ends if self.stop_may_be_quoted else ()).difference(self.callers_stop)


class _Reasoning:
    """A block of reasoning that has not been closed yet."""

    def __init__(self, ends: tuple[str, ...], *, assumed: bool = False) -> None:
        self.ends = ends
        self.assumed = assumed  # no marker opened it; the model is expected to start with reasoning
        self.scanner = MarkerScanner(ends, quotable=ends)
        self.pieces: list[str] = []

    def hidden_reply(self) -> str:
        """For output that ended by itself with this block still open: the part of it that must be the reply."""
        text = "".join(self.pieces)
        # A stray backtick can make the real closing marker look quoted.
        unquoted = (f"(?<!`){end}|{end}(?!`)" for end in map(re.escape, self.ends))
        if ends := [found.end() for pattern in unquoted for found in re.finditer(pattern, text)]:
            return text[max(ends) :]
        return text if self.assumed else ""


class ReplyExtractor:
    """Extracts a reply from a stream. It holds text back for as long as that might turn out to be part of a tag."""

    def __init__(self, rules: ReplyRules) -> None:
        self._rules = rules
        self._reply = MarkerScanner(rules.reply_ends, quotable=rules.quotable_ends)
        self._has_text = False
        self._spaces = ""
        self._opening = ""  # output that might still become the echo or a leading marker
        self._half_pair = ""
        self._echo = ""
        self._at_start = True
        self._reasoning: _Reasoning | None = None
        self._thoughts = ""
        self.saw_reasoning = False
        self.stopped = False
        self.restart()

    def expect_echo(self, prompt: str) -> None:
        """Remove `prompt` from the output, if the output starts with exactly that."""
        self._echo = prompt

    def go_on_after_text(self) -> None:
        """The reply has begun elsewhere, so a space at the start of the output belongs to it."""
        self._has_text = True

    def restart(self) -> None:
        """Prepare for a new message that continues the same reply, and may have its own tag and reasoning."""
        self._at_start, self._reasoning = True, None
        if self._rules.starts_thinking:
            stop = (*self._rules.stop, *self._rules.callers_stop)
            ends = tuple(end for end in self._rules.reasoning_ends.values() if end not in stop)
            self._reasoning = _Reasoning(ends, assumed=True)

    def note_separate_reasoning(self) -> None:
        """The server sends the reasoning in a field of its own, so the output will not start inside it."""
        if self._reasoning and self._reasoning.assumed and not self._reasoning.pieces:
            self._reasoning = None

    @property
    def held(self) -> str:
        """The output that has been held back so far."""
        return self._spaces + self._reply.held + self._opening

    def feed(self, chunk: str) -> str:
        """Take the next chunk of output, and return the text that is now certain to be part of the reply."""
        chunk, self._half_pair = self._half_pair + chunk, ""
        if "\ud800" <= chunk[-1:] <= "\udbff":
            chunk, self._half_pair = chunk[:-1], chunk[-1]
        return self._advance(repair_text(chunk), final=False)

    def take_reasoning(self) -> str:
        """The text between reasoning markers that has been fed since this was last called."""
        taken, self._thoughts = self._thoughts, ""
        return taken

    def finish(self, cut_off: bool = False) -> str:
        """End the output, and return the rest of the reply. `cut_off` says that the model did not end it by itself."""
        rest = self._advance(repair_text(self._half_pair), final=True)
        if (unclosed := self._reasoning) and not cut_off:
            self._reasoning = None
            rest += self._advance(unclosed.hidden_reply(), final=True)
        return rest

    def _advance(self, text: str, *, final: bool) -> str:
        if self.stopped:
            return ""
        if self._echo or self._at_start:
            self._opening += text
            ready = self._skip_echo(final) and (not self._at_start or self._skip_opening(final))
            if not (ready or final):
                return ""
            text, self._opening = self._opening, ""
        certain = self._reply.feed(text, final=final)
        self.stopped = self._reply.marker is not None
        return self._without_outer_space(certain)

    def _skip_echo(self, final: bool) -> bool:
        if not final and len(self._opening) < len(self._echo) and self._echo.startswith(self._opening):
            return False
        self._opening, self._echo = self._opening.removeprefix(self._echo), ""
        return True

    def _skip_opening(self, final: bool) -> bool:
        """Drop the leading markers and the reasoning. Returns False while it is not yet clear where they end."""
        while True:
            if reasoning := self._reasoning:
                text, self._opening = self._opening, ""
                if text:
                    reasoning.pieces.append(text)
                self._thoughts += reasoning.scanner.feed(text, final=final)
                if reasoning.scanner.marker is None:
                    return False
                self._opening, self._reasoning = reasoning.scanner.held, None
            head, markers = self._opening.lstrip(), self._rules.leading_markers
            if marker := next((it for it in markers if head.startswith(it)), None):
                self._opening = head.removeprefix(marker)
                if end := self._rules.reasoning_ends.get(marker):
                    self._reasoning, self.saw_reasoning = _Reasoning((end,)), True
            elif not final and any(it.startswith(head) for it in markers):
                return False
            else:
                self._at_start = False
                return True

    def _without_outer_space(self, text: str) -> str:
        text = self._spaces + text
        kept = text.rstrip()
        self._spaces = text[len(kept) :]
        if kept and not self._has_text:
            self._has_text = True
            return _indentation(kept) + kept.lstrip()
        return kept


def _indentation(text: str) -> str:
    """The indentation of the first line that is not blank. One space is none: many tokens begin with one."""
    space = text[: len(text) - len(text.lstrip())].rpartition("\n")[2].rpartition("\r")[2]
    return "" if space == " " else space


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
    return extract_reply(transcript[start:] if start else transcript.lstrip(), rules)
