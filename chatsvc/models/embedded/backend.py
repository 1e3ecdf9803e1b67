"""The back end that runs a model on the CPU, through CTranslate2."""

import threading
import time
from collections import deque
from collections.abc import Generator
from pathlib import Path
from typing import Any

import ctranslate2

from chatsvc.concurrency import Cancellation
from chatsvc.domain.turns import Usage
from chatsvc.models.backend import CompletionRequest, Finish, ModelOutput
from chatsvc.models.tokenizers import HubTokenizer

POLL_SECONDS = 0.01


class _Generation:
    """Collects tokens from the thread that CTranslate2 runs. They are polled, since waiting would block the worker."""

    def __init__(self) -> None:
        self.token_ids: deque[int] = deque()
        self.abandoned = False
        self.result: Any = None

    def on_token(self, step: Any) -> bool:
        self.token_ids.append(step.token_id)
        return self.abandoned


class EmbeddedBackend:
    """Generates one reply at a time from a converted model."""

    def __init__(self, folder: Path, tokenizer: HubTokenizer) -> None:
        self._generator = ctranslate2.Generator(str(folder), max_queued_batches=-1)
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._latest: _Generation | None = None

    def stream(self, request: CompletionRequest, cancellation: Cancellation) -> Generator[ModelOutput, None, None]:
        """See `Backend.stream`. It waits until any earlier reply has ended."""
        while not self._lock.acquire(timeout=10 * POLL_SECONDS):
            cancellation.check()
        self._latest = generation = _Generation()
        try:
            cancellation.confirm()
            yield from self._run(generation, request, cancellation)
        finally:
            generation.abandoned = True
            self._lock.release()

    def close(self) -> None:
        """Stop the reply in progress, and wait for its thread."""
        # The native thread calls back into Python, so it must have ended before the interpreter does.
        if (generation := self._latest) and generation.result:
            generation.abandoned = True
            while not generation.result.done():
                time.sleep(POLL_SECONDS)

    def _run(
        self, generation: _Generation, request: CompletionRequest, cancellation: Cancellation
    ) -> Generator[ModelOutput, None, None]:
        vocabulary = self._tokenizer.compiled
        prompt = self._tokenizer.encode(self._tokenizer.implied_start + (request.text or ""))
        ends = [token_id for token_id, token in vocabulary.added_tokens.items() if token.special]
        [generation.result] = self._generator.generate_batch(
            [vocabulary.decode_tokens(prompt)],
            asynchronous=True,
            callback=generation.on_token,
            include_prompt_in_result=False,
            end_token=ends,
            max_length=request.sampling.max_tokens,
            sampling_topk=1 if 0 in (request.sampling.temperature, request.sampling.top_p) else 40,
            sampling_topp=request.sampling.top_p or 1,
            sampling_temperature=request.sampling.temperature or 1,
        )
        decoder, written = vocabulary.decode_stream(prompt[-4:], skip_special_tokens=True), 0
        while not generation.result.done() or generation.token_ids:
            if not generation.token_ids:
                cancellation.sleep(POLL_SECONDS)
            elif (token_id := generation.token_ids.popleft()) not in ends:
                written += 1
                yield decoder.step(token_id) or ""
        generation.result.result()  # raises what the native side raised
        yield Finish("length" if written >= request.sampling.max_tokens else "stop", Usage(len(prompt), written))
