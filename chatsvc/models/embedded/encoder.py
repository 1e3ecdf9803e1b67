"""Runs a BERT embedding model from the hub on the CPU, through CTranslate2."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import ctranslate2
import gevent.monkey
import numpy as np
from ctranslate2 import specs

from chatsvc.concurrency import Cancellation
from chatsvc.domain.errors import ModelError, SetupError
from chatsvc.models.embedded.conversion import POOLING_FILE, converted, load_weights, vocabulary
from chatsvc.models.embedding import Encoded, Vectors
from chatsvc.models.hub import read_json
from chatsvc.models.tokenizers import HubTokenizer

MAX_TOKENS = 256
TEXTS_AT_ONCE = 8
POLL_SECONDS = 0.001
# The encoder cannot run in the background by itself, and a thread of gevent's would block the worker.
_start_system_thread = gevent.monkey.get_original("_thread", "start_new_thread")


class LocalEncoder:
    """See `Encoder`. It uses two threads, of which background work gets only one, so that a query never waits."""

    def __init__(self, source: str, tokenizer: HubTokenizer, data_dir: Path) -> None:
        self._tokenizer = tokenizer.compiled
        folder = converted(source, data_dir, lambda weights: _bert_spec(source, weights, tokenizer))
        self._encoder = ctranslate2.Encoder(str(folder), inter_threads=2, intra_threads=1, max_queued_batches=-1)
        self._uses_first_token = bool(read_json(folder / "config.json").get("uses_first_token"))
        self._batches = threading.Lock()

    def encode(self, texts: Sequence[str], cancellation: Cancellation) -> Encoded:
        """See `Encoder.encode`."""
        encoded = [self._token_ids(text) for text in texts]
        by_length = sorted(range(len(texts)), key=lambda index: len(encoded[index]))  # so that little is padded
        vectors: dict[int, Vectors] = {}
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            batch = by_length[first : first + TEXTS_AT_ONCE]
            with self._batches if len(texts) > 1 else nullcontext():
                states = self._run([encoded[index] for index in batch], cancellation)
            for index, its_states in zip(batch, states, strict=True):
                vectors[index] = its_states[: 1 if self._uses_first_token else len(encoded[index])].mean(axis=0)
        return Encoded(np.stack([vectors[index] for index in range(len(texts))]), sum(map(len, encoded)))

    def close(self) -> None:
        """There is nothing to release."""

    def _token_ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, padding=None, truncation=None).ids
        return ids if len(ids) <= MAX_TOKENS else [*ids[: MAX_TOKENS - 1], ids[-1]]

    def _run(self, batch: list[list[int]], cancellation: Cancellation) -> Vectors:
        outcome: list[Any] = []

        def forward() -> None:
            try:
                outcome.append(np.array(self._encoder.forward_batch(batch).last_hidden_state))
            except Exception as error:
                outcome.append(ModelError(f"The embedding model failed ({type(error).__name__})."))

        cancellation.check()
        _start_system_thread(forward, ())
        while not outcome:
            cancellation.sleep(POLL_SECONDS)
        if isinstance(outcome[0], ModelError):
            raise outcome[0]
        return np.asarray(outcome[0], np.float32)


def _bert_spec(source: str, folder: Path, tokenizer: HubTokenizer) -> Any:
    config = read_json(folder / "config.json")
    if (config.get("model_type"), config.get("hidden_act")) != ("bert", "gelu"):
        raise SetupError(
            f"A local embedding model must have BERT's architecture, and {source} has not. "
            "Run it on an embeddings server and set base_url."
        )
    encoder = specs.TransformerEncoderSpec(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        pre_norm=False,
        activation=specs.Activation.GELU,
        layernorm_embedding=True,
        num_source_embeddings=2,
        embeddings_merge=specs.EmbeddingsMerge.ADD,
    )
    _fill(encoder, {name.removeprefix("bert."): tensor for name, tensor in load_weights(folder).items()})
    spec = specs.TransformerEncoderModelSpec(encoder)
    spec.register_vocabulary(vocabulary(tokenizer, config["vocab_size"]))
    spec.config.layer_norm_epsilon = config["layer_norm_eps"]
    spec.config.unk_token = tokenizer.control_tokens[0]  # it is required, and goes unused since inputs are IDs
    spec.config.add_attribute("uses_first_token", read_json(folder / POOLING_FILE).get("pooling_mode_cls_token", False))
    return spec


def _fill(encoder: Any, tensors: Mapping[str, Any]) -> None:
    def joined(part: str, *names: str) -> Any:
        return np.concatenate([tensors[f"{name}.{part}"] for name in names]).astype(np.float32)

    def linear(target: Any, *names: str) -> None:
        target.weight, target.bias = joined("weight", *names), joined("bias", *names)

    def norm(target: Any, name: str) -> None:
        target.gamma, target.beta = joined("weight", name), joined("bias", name)

    encoder.scale_embeddings = False
    encoder.embeddings[0].weight = joined("weight", "embeddings.word_embeddings")
    encoder.embeddings[1].weight = joined("weight", "embeddings.token_type_embeddings")
    encoder.position_encodings.encodings = joined("weight", "embeddings.position_embeddings")
    norm(encoder.layernorm_embedding, "embeddings.LayerNorm")
    for index, layer in enumerate(encoder.layer):
        at = f"encoder.layer.{index}"
        linear(layer.self_attention.linear[0], *(f"{at}.attention.self.{it}" for it in ("query", "key", "value")))
        linear(layer.self_attention.linear[1], f"{at}.attention.output.dense")
        norm(layer.self_attention.layer_norm, f"{at}.attention.output.LayerNorm")
        linear(layer.ffn.linear_0, f"{at}.intermediate.dense")
        linear(layer.ffn.linear_1, f"{at}.output.dense")
        norm(layer.ffn.layer_norm, f"{at}.output.LayerNorm")
