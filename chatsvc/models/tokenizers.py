"""Three ways to count tokens. All load at start-up; none touches the network afterwards."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import tiktoken
import tokenizers

from chatsvc.domain.errors import SetupError
from chatsvc.models.hub import tokenizer_folder

DOWNLOAD_SECONDS = 10
REMEMBERED_LINES = 20_000


class Tokenizer(Protocol):
    """Counts the tokens of a model's vocabulary."""

    name: str
    control_tokens: Sequence[str]
    # What the tokenizer puts before every prompt by itself, such as `<s>`.
    implied_start: str

    def count(self, text: str) -> int:
        """The number of tokens in `text`."""

    def added_tokens_of(self, model_name: str | None) -> Sequence[str] | None:
        """All the tokens that the model has besides pieces of text, or None if this may not be its tokenizer."""


class Estimate:
    """A count that needs no vocabulary. It errs high, so that a prompt which fits by this count fits the model."""

    name = "estimate"
    control_tokens: Sequence[str] = ()
    implied_start = ""
    _ASCII_PIECE = re.compile(r"[A-Z]?[a-z]{1,4}| {2,4}| (?![A-Za-z])|[\x00-\x1f!-\x7f]")

    def count(self, text: str) -> int:
        """Estimate the number of tokens in `text`."""
        # Outside ASCII, a token for each byte but the first: two for a Chinese character, three for an emoji.
        return len(self._ASCII_PIECE.findall(text)) + len(text.encode()) - len(text)

    def added_tokens_of(self, model_name: str | None) -> Sequence[str] | None:
        """None, as an estimate knows no vocabulary."""
        return None


class Tiktoken:
    """One of OpenAI's vocabularies."""

    implied_start = ""
    _LINE_START = re.compile(r"(?<=\S\n)(?=[^\s/])")  # no token spans such a place

    def __init__(self, encoding: tiktoken.Encoding) -> None:
        self.name = f"tiktoken:{encoding.name}"
        self.control_tokens: Sequence[str] = sorted(encoding.special_tokens_set)
        self._encoding = encoding
        self._counts: dict[int, int] = {}  # by the hash of a line, so that no text is kept

    def count(self, text: str) -> int:
        """The number of tokens in `text`. Control tokens count as plain text.

        Each line is counted once, though it is seen again as a part of a message, a quotation or a transcript.
        """
        if len(self._counts) > REMEMBERED_LINES:
            self._counts = {}
        counts, total = self._counts, 0
        for line in self._LINE_START.split(text):
            if (tokens := counts.get(key := hash(line))) is None:
                tokens = counts[key] = len(self._encoding.encode_ordinary(line))
            total += tokens
        return total

    def added_tokens_of(self, model_name: str | None) -> Sequence[str] | None:
        """The control tokens, but only for an OpenAI model with this vocabulary, since it is the default for all."""
        with suppress(KeyError):
            if tiktoken.encoding_name_for_model(model_name or "") == self._encoding.name:
                return [*self.control_tokens, "<|im_start|>", "<|im_sep|>", "<|im_end|>"]
        return None


class HubTokenizer:
    """The tokenizer of a model on the Hugging Face hub, or in a folder."""

    def __init__(self, source: str) -> None:
        self.name = f"hf:{source}"
        file = tokenizer_folder(source) / "tokenizer.json"
        try:
            self.compiled = tokenizers.Tokenizer.from_file(file).compile()
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot load the tokenizer {self.name}: {error}") from None
        added = self.compiled.added_tokens.values()
        self.control_tokens: Sequence[str] = [token.content for token in added if token.special]
        first = self.compiled.tokenize("a", padding=None)[0]
        self.implied_start = first if first in self.control_tokens else ""

    def added_tokens_of(self, model_name: str | None) -> Sequence[str] | None:
        """The vocabulary's added tokens. A hub tokenizer is only used where it was named as the model's own."""
        return [token.content for token in self.compiled.added_tokens.values()]

    def is_one_token(self, text: str) -> bool:
        """Whether the vocabulary has a single token for `text`."""
        ids = self.encode(text)
        return len(ids) == 1 and self.compiled.decode(ids, skip_special_tokens=False).strip() == text

    def encode(self, text: str) -> list[int]:
        """The token IDs of `text`, with no start token added."""
        return self.compiled.encode(text, add_special_tokens=False, padding=None, truncation=None).ids

    def count(self, text: str) -> int:
        """The number of tokens in `text`."""
        return len(self.compiled.encode(text, add_special_tokens=False, padding=None, truncation=None))


def load_tokenizer(name: str, data_dir: Path) -> Tokenizer:
    """Load the tokenizer that a `tokenizer` setting names. Raises SetupError."""
    kind, _, source = name.partition(":")
    if kind == "hf":
        return HubTokenizer(source)
    return _load_tiktoken(source, data_dir) if kind == "tiktoken" else Estimate()


def _load_tiktoken(encoding: str, data_dir: Path) -> Tiktoken:
    if encoding not in (known := tiktoken.list_encoding_names()):
        raise SetupError(f"tiktoken has no encoding '{encoding}'; there are: {', '.join(known)}.")
    os.environ.setdefault("TIKTOKEN_CACHE_DIR", str(data_dir / "tiktoken"))
    loaded: list[tiktoken.Encoding] = []

    def load() -> None:
        try:
            loaded.append(tiktoken.get_encoding(encoding))
        except (OSError, ValueError):
            return

    # tiktoken downloads with no timeout, so it runs in a thread that can be abandoned.
    loader = threading.Thread(target=load, daemon=True)
    loader.start()
    loader.join(DOWNLOAD_SECONDS)
    if not loaded:
        raise SetupError(
            f"The vocabulary of tiktoken:{encoding} is not in {os.environ['TIKTOKEN_CACHE_DIR']} and could not be "
            f'downloaded within {DOWNLOAD_SECONDS} seconds. Copy it there, or set tokenizer = "estimate" or "hf:…".'
        )
    return Tiktoken(loaded[0])
