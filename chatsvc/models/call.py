"""One request to a model, from prompt to bare reply."""

from collections.abc import Callable
from contextlib import closing

from chatsvc import metrics
from chatsvc.domain import FinishReason, Usage
from chatsvc.logs import log
from chatsvc.models.backend import Control, Finish, Request, Sampling
from chatsvc.models.catalog import Model
from chatsvc.models.tokenizers import Estimate
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.extraction import ReplyExtractor
from chatsvc.text import repaired

# A server that counts less than half of what we do, and at least this many fewer, has cut the prompt.
LEAST_CUT_TOKENS = 16


class Call:
    """`usage` holds what was spent even if `run` raises: the server's figures, or else our own."""

    def __init__(self, model: Model, prompt: Prompt, sampling: Sampling) -> None:
        self._model = model
        self._prompt = prompt
        # A chat server knows where its model stops, and some refuse the parameter.
        stop = model.dialect.rules.stop if prompt.text is not None else model.settings.stop or ()
        self._request = Request(prompt.messages, prompt.text, stop, sampling)
        self.usage = Usage()
        self.reported: Usage | None = None
        self.met_stop_string = False

    def run(self, control: Control, extractor: ReplyExtractor, emit: Callable[[str], None]) -> FinishReason:
        """Passes settled text to `emit`, which gets an empty string for any other sign of life."""
        if self._model.settings.echo and self._prompt.text:
            extractor.expect_echo(self._prompt.text)
        output: list[str] = []
        finish = Finish("stop")
        try:
            with closing(self._model.backend.stream(self._request, control)) as pieces:
                for piece in pieces:
                    if isinstance(piece, Finish):
                        finish = piece
                        continue
                    output.append(piece)
                    emit(extractor.feed(piece))
                    if extractor.stopped:
                        self.met_stop_string = True
                        break
        finally:
            if finish.usage or output:
                self._account(finish.usage, output)
        return finish.reason

    def whole(self, control: Control) -> tuple[str, FinishReason]:
        """For callers that do not stream."""
        extractor, pieces = ReplyExtractor(self._model.dialect.rules), list[str]()
        reason = self.run(control, extractor, pieces.append)
        return "".join(pieces) + extractor.finish(), reason

    def _account(self, reported: Usage | None, output: list[str]) -> None:
        if reported and self._was_cut(reported.prompt_tokens):
            metrics.truncations.labels("server").inc()
            log.warning(
                "prompt_truncated_by_server",
                model=self._model.name,
                sent_tokens=self._prompt.tokens,
                server_tokens=reported.prompt_tokens,
                advice="Raise the server's window, or lower context_tokens to match it.",
            )
        self.reported = reported
        self.usage = reported or Usage(self._prompt.tokens, self._model.dialect.meter.count(repaired("".join(output))))
        for kind, tokens in vars(self.usage).items():
            metrics.tokens.labels(self._model.name, kind.removesuffix("_tokens")).inc(tokens)

    def _was_cut(self, theirs: int) -> bool:
        if 2 * theirs >= self._prompt.tokens or self._prompt.tokens - theirs < LEAST_CUT_TOKENS:
            return False
        # The estimate can be thrice the truth for Chinese, so with it the characters must agree.
        characters = sum(len(message.content) for message in self._prompt.messages)
        return self._model.dialect.tokenizer.name != Estimate.name or theirs < characters / 4
