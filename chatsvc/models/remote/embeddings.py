"""Asks an OpenAI-compatible server's `/embeddings` for vectors."""

from collections.abc import Sequence

import numpy as np
import orjson

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import ModelError
from chatsvc.models.backend import PromptRefused
from chatsvc.models.embedding import Encoded
from chatsvc.models.remote.server import ModelServer
from chatsvc.models.tokenizers import Estimate
from chatsvc.settings import ModelSettings

MAX_ANSWER_BYTES = 16 * 2**20
# The fault may lie with the request. llama.cpp answers 500 to one that is too large.
_REFUSING_STATUSES = (400, 413, 422, 500)


class RemoteEncoder:
    """See `Encoder`. It never retries: a turn has no time for that, and a job is tried again as a whole."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._server = ModelServer(settings)

    def encode(self, texts: Sequence[str], cancellation: Cancellation) -> Encoded:
        """See `Encoder.encode`."""
        body = {"model": self._settings.name, "input": texts, **self._settings.extra_body}
        with self._server.request(f"{self._server.base_path}/embeddings", body, cancellation) as response:
            answer = response.text(MAX_ANSWER_BYTES)
        if response.status != 200:  # its words are not passed on, since they may quote a user's text
            error = PromptRefused if response.status in _REFUSING_STATUSES else ModelError
            raise error(f"The embeddings server answered {response.status}.")
        try:
            document = orjson.loads(answer)
            items = sorted(document["data"], key=lambda item: item.get("index", 0))
            vectors = np.array([item["embedding"] for item in items], np.float32)
        except (ValueError, LookupError, TypeError, AttributeError):
            vectors = np.empty(0, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not (vectors.size and np.isfinite(vectors).all()):
            raise ModelError("The embeddings server's answer is not one list of numbers for each text.")
        match document:
            case {"usage": {"prompt_tokens": int(tokens)}} if 0 < tokens < 2**31:
                return Encoded(vectors, tokens)
        return Encoded(vectors, sum(map(Estimate().count, texts)))

    def close(self) -> None:
        """Close the idle connections."""
        self._server.close()
