"""A small model inside the process, on CTranslate2."""

import threading
import time
from collections import deque
from collections.abc import Generator
from pathlib import Path
from typing import Any

import ctranslate2

from chatsvc.domain import Usage
from chatsvc.models.backend import Control, Finish, Request
from chatsvc.models.tokenizers import HubTokenizer

POLL_SECONDS = 0.01


class _Job:
    """CTranslate2 writes from a thread of its own. Polling its output keeps every other stream moving."""

    def __init__(self) -> None:
        self.token_ids: deque[int] = deque()
        self.abandoned = False
        self.result: Any = None

    def on_token(self, step: Any) -> bool:
        self.token_ids.append(step.token_id)
        return self.abandoned


class EmbeddedBackend:
    def __init__(self, folder: Path, tokenizer: HubTokenizer) -> None:
        self._generator = ctranslate2.Generator(str(folder), max_queued_batches=-1)
        self._tokenizer = tokenizer
        self._one_at_a_time = threading.Lock()
        self._latest: _Job | None = None

    def stream(self, request: Request, control: Control) -> Generator[str | Finish, None, None]:
        while not self._one_at_a_time.acquire(timeout=10 * POLL_SECONDS):
            control.check()
        self._latest = job = _Job()
        try:
            yield from self._run(job, request, control)
        finally:
            job.abandoned = True
            self._one_at_a_time.release()

    def close(self) -> None:
        # The native thread calls back into Python, so it must have ended before the interpreter does.
        if (job := self._latest) and job.result:
            job.abandoned = True
            while not job.result.done():
                time.sleep(POLL_SECONDS)

    def _run(self, job: _Job, request: Request, control: Control) -> Generator[str | Finish, None, None]:
        vocabulary = self._tokenizer.compiled
        prompt = self._tokenizer.encode(self._tokenizer.implied_start + (request.text or ""))
        ends = [token_id for token_id, token in vocabulary.added_tokens.items() if token.special]
        [job.result] = self._generator.generate_batch(
            [vocabulary.decode_tokens(prompt)],
            asynchronous=True,
            callback=job.on_token,
            include_prompt_in_result=False,
            end_token=ends,
            max_length=request.sampling.max_tokens,
            sampling_topk=40 if request.sampling.temperature else 1,
            sampling_topp=request.sampling.top_p or 1,
            sampling_temperature=request.sampling.temperature or 1,
        )
        decoder, written = vocabulary.decode_stream(prompt[-4:], skip_special_tokens=True), 0
        while not job.result.done() or job.token_ids:
            if not job.token_ids:
                control.sleep(POLL_SECONDS)
            elif (token_id := job.token_ids.popleft()) not in ends:
                written += 1
                yield decoder.step(token_id) or ""
        job.result.result()  # raises what the native side raised
        yield Finish("length" if written >= request.sampling.max_tokens else "stop", Usage(len(prompt), written))
