"""A model's window and its largest reply, and where each figure came from."""

import math
import threading
import time
from typing import Literal, NamedTuple

from chatsvc.logs import log
from chatsvc.models.hosted import HostedModel
from chatsvc.models.remote import probes
from chatsvc.models.remote.errors import RetryableModelError
from chatsvc.settings import ModelSettings

ASSUMED_WINDOW = 4096
# A CPU reads a few hundred tokens a second, so a larger window means a long wait for each reply.
EMBEDDED_WINDOW = 1280
# A smaller figure in an error or in a count of tokens is more likely a misreading than a real window.
MIN_LEARNED_WINDOW = 1024
# One's own server may be restarted with another window, so it is asked again this often.
REFRESH_SECONDS = 600
RECHECK_SECONDS = 60  # the same, while its counts of tokens suggest that it cuts prompts
# A server that does not answer is next asked after this many times as long as it kept us waiting.
WAIT_PER_DELAY = 10
NEGLIGIBLE_SECONDS = 0.05

Source = Literal["the settings", "the server", "the table of hosted models", "the default"]


class Figure(NamedTuple):
    """A number of tokens, and who gave it."""

    tokens: int
    source: Source


class ModelLimits:
    """What one worker knows of one model's limits. Reading a figure asks the server, if it has yet to answer."""

    def __init__(self, key: str, model: ModelSettings, hosted: HostedModel | None) -> None:
        self._key, self._model, self._hosted = key, model, hosted
        self._told = probes.ToldLimits()
        self._real_window: int | None = None  # what the server showed by refusing or cutting a prompt
        self._real_window_until = math.inf
        self._most_read = 0  # the largest prompt that the server has counted
        self._real_max_reply: int | None = None
        self._has_replied = False
        self._lock = threading.Lock()
        self._is_pending = bool(model.base_url and (hosted or model.api == "anthropic" or not model.context_tokens))
        self._ask_at = 0 if self._is_pending else math.inf
        self._asked_at = -math.inf

    @property
    def window(self) -> Figure:
        """The tokens of a prompt and its reply together."""
        expected = self._expected_window()
        if self._real_window and time.monotonic() > self._real_window_until:  # it may have been given a larger one
            self._real_window_until = time.monotonic() + REFRESH_SECONDS
            self._real_window = self._real_window if self.reported_window() == self._real_window else None
        if self._real_window and self._real_window < expected.tokens:
            return Figure(self._real_window, "the server")
        return expected

    @property
    def max_reply(self) -> int | None:
        """The most tokens that one answer may have, reasoning included, if the server has told."""
        return self._real_max_reply or self._current().max_reply

    @property
    def hosted(self) -> HostedModel | None:
        """The model's entry in the table, unless it is a local model that has only been given a hosted one's name."""
        return self._hosted if self._hosted and not self._current().is_self_hosted else None

    @property
    def is_provisional(self) -> bool:
        """Whether the window may yet change, because the server has not answered."""
        return self.window.source != "the settings" and self._is_pending

    @property
    def advice(self) -> str:
        """What an operator should know when a message does not fit."""
        window, setting = self.window, f"models.{self._key}.context_tokens"
        if window.source == "the default" and self._model.base_url:
            return f"The model's window is not known, so {window.tokens} is assumed. Set {setting} to the real size."
        return f"The model's window is {window.tokens}, from {window.source}; see {setting}."

    def note_reply(self, prompt_tokens: int) -> None:
        """The model has answered. So its server is up, and is asked just once more if it has told nothing so far."""
        self._most_read = max(self._most_read, prompt_tokens)
        if not self._has_replied and (self._is_pending or self._is_assumed):
            self._ask_at = 0
        self._has_replied = True

    def note_max_reply(self, tokens: int) -> None:
        """The server has refused a cap above this."""
        self._real_max_reply = tokens

    def note_overflow(self, window: int | None) -> None:
        """The server has refused or cut a prompt, and may have shown its real `window`. Later prompts will fit it."""
        if window and MIN_LEARNED_WINDOW <= window < self.window.tokens:
            log.warning("window_is_smaller", model=self._key, expected=self.window.tokens, real=window)
            self._real_window, self._real_window_until = window, time.monotonic() + REFRESH_SECONDS

    def note_probable_cut(self, sent_tokens: int, read_tokens: int) -> bool:
        """A server that tells no window has counted far fewer tokens than were sent. Returns whether it cut them."""
        window = 1 << (max(read_tokens, self._most_read) - 1).bit_length()  # such windows are powers of two
        if was_cut := not self._hosted and MIN_LEARNED_WINDOW <= window < sent_tokens:
            self.note_overflow(window)
        return was_cut

    def reported_window(self) -> int | None:
        """The window that the server itself reports, whatever the settings say. It is asked if it was not lately."""
        if self._model.base_url and time.monotonic() - self._asked_at > RECHECK_SECONDS:
            self._ask_at = 0
        return self._current().window

    @property
    def _is_assumed(self) -> bool:
        """A proxy may answer for a server that is down, so a server that has told nothing is asked again."""
        return bool(self._model.base_url and not (self._model.context_tokens or self._told.window or self._hosted))

    def _expected_window(self) -> Figure:
        if self._model.context_tokens:
            return Figure(self._model.context_tokens, "the settings")
        if window := self._current().window:
            return Figure(window, "the server")
        if self._hosted and (window := self._hosted.entry.context_window):
            return Figure(window, "the table of hosted models")
        return Figure(ASSUMED_WINDOW if self._model.base_url else EMBEDDED_WINDOW, "the default")

    def _current(self) -> probes.ToldLimits:
        # While the first answer is awaited, other turns wait too, or they would cut their history to the default.
        if time.monotonic() >= self._ask_at and self._lock.acquire(blocking=self._is_pending):
            try:
                if time.monotonic() >= self._ask_at:
                    self._ask()
            finally:
                self._lock.release()
        return self._told

    def _ask(self) -> None:
        self._asked_at, before = time.monotonic(), self._told.window
        try:
            told = probes.limits(self._model, may_be_own=not (self._hosted and self._hosted.is_direct))
        except RetryableModelError:
            if self._is_pending and not self._has_replied:
                delay = time.monotonic() - self._asked_at
                self._ask_at = time.monotonic() + WAIT_PER_DELAY * delay if delay > NEGLIGIBLE_SECONDS else 0
                return
            told = self._told
        if before and told.window and told.window != before:
            self._real_window = None
        self._told, self._is_pending = told if told.window or not before else self._told, False
        self._ask_at = time.monotonic() + REFRESH_SECONDS if self._told.is_self_hosted or self._is_assumed else math.inf
