"""Embedding models, on a server or on this machine's CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from chatsvc.concurrency import Cancellation
from chatsvc.settings import ModelSettings

Vectors = NDArray[np.float32]


class Encoder(Protocol):
    """Turns texts into vectors."""

    def encode(self, texts: Sequence[str], cancellation: Cancellation) -> Vectors:
        """One row for each text. Raises ModelError, Cancelled or DeadlineExceeded."""

    def close(self) -> None:
        """Release whatever it holds."""


@dataclass(frozen=True)
class EmbeddingModel:
    """An embedding model that is ready to use. Its vectors have length 1."""

    key: str  # its key under `[models]` in the settings
    name: str  # its vectors are stored under this
    settings: ModelSettings
    encoder: Encoder

    def embed_query(self, text: str, cancellation: Cancellation) -> Vectors:
        """The vector of something to look for."""
        return _normalised(self.encoder.encode([self.settings.query_prefix + text], cancellation)[0])

    def embed_passages(self, texts: Sequence[str], cancellation: Cancellation) -> Vectors:
        """The vectors of things to be found, one to a row."""
        return _normalised(self.encoder.encode([self.settings.passage_prefix + it for it in texts], cancellation))


def _normalised(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12), np.float32)
