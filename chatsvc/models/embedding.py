"""Embedding models, on a server or on this machine's CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from chatsvc.concurrency import Cancellation
from chatsvc.models.hosted import HostedModel
from chatsvc.models.spans import model_span
from chatsvc.settings import ModelSettings

Vectors = NDArray[np.float32]


class Encoded(NamedTuple):
    """The vectors of some texts, one to a row, and the tokens that the model read for them."""

    vectors: Vectors
    tokens: int


class Encoder(Protocol):
    """Turns texts into vectors."""

    def encode(self, texts: Sequence[str], cancellation: Cancellation) -> Encoded:
        """Raises ModelError, Cancelled or DeadlineExceeded."""

    def close(self) -> None:
        """Release whatever it holds."""


@dataclass(frozen=True)
class EmbeddingModel:
    """An embedding model that is ready to use. Its vectors have length 1."""

    key: str  # its key under `[models]` in the settings
    name: str  # its vectors are stored under this
    settings: ModelSettings
    encoder: Encoder
    hosted: HostedModel | None = None

    def embed_query(self, text: str, cancellation: Cancellation) -> Encoded:
        """The vector of something to look for, as the only row."""
        return self._embed([self.settings.query_prefix + text], cancellation)

    def embed_passages(self, texts: Sequence[str], cancellation: Cancellation) -> Encoded:
        """The vectors of things to be found."""
        return self._embed([self.settings.passage_prefix + it for it in texts], cancellation)

    def _embed(self, texts: Sequence[str], cancellation: Cancellation) -> Encoded:
        with model_span("embeddings", self.settings) as span:
            vectors, tokens = self.encoder.encode(texts, cancellation)
            span.set_attribute("gen_ai.usage.input_tokens", tokens)
        return Encoded(_normalised(vectors), tokens)


def _normalised(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12), np.float32)
