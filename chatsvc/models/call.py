"""One request to a model, from a prompt to the reply without tags."""

from collections.abc import Callable
from contextlib import closing

from chatsvc import metrics
from chatsvc.concurrency import Cancellation, DeadlineExceeded
from chatsvc.domain.errors import ModelTimeout
from chatsvc.domain.text import repair_text
from chatsvc.domain.turns import FinishReason, Usage
from chatsvc.logs import log
from chatsvc.models.backend import CompletionRequest, Finish, Sampling
from chatsvc.models.catalog import Model
from chatsvc.models.tokenizers import Estimate
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.extraction import ReplyExtractor

# A server that counts less than half the tokens that we do, and at least this many fewer, has truncated the prompt.
MIN_TRUNCATED_TOKENS = 16


class ModelCall:
    """Sends one prompt, and accounts for the tokens that it used."""

    def __init__(self, model: Model, prompt: Prompt, sampling: Sampling) -> None:
        self._model = model
        self._prompt = prompt
        # A chat server knows where its model stops, and some refuse the parameter.
        stop = model.chat_format.reply_rules.stop if prompt.text is not None else model.settings.stop or ()
        self._request = CompletionRequest(prompt.messages, prompt.text, stop, sampling)
        self.usage = Usage()  # the server's figures, or else our own; it is set even if the call fails
        self.reported_usage: Usage | None = None
        self.met_stop_string = False

    def stream(
        self, cancellation: Cancellation, extractor: ReplyExtractor, emit: Callable[[str], None]
    ) -> FinishReason:
        """Pass the reply to `emit` piece by piece. An empty piece means that the model has produced something else."""
        if self._model.settings.echo and self._prompt.text:
            extractor.expect_echo(self._prompt.text)
        output: list[str] = []
        finish = Finish("stop")
        try:
            with closing(self._model.backend.stream(self._request, cancellation)) as pieces:
                for piece in pieces:
                    if isinstance(piece, Finish):
                        finish = piece
                        continue
                    output.append(piece)
                    emit(extractor.feed(piece))
                    if extractor.stopped:
                        self.met_stop_string = True
                        break
        except DeadlineExceeded:
            seconds = cancellation.timeout_seconds
            raise ModelTimeout(f"The model did not finish its reply within {seconds:g} seconds.") from None
        finally:
            if finish.usage or output:
                self._record_usage(finish.usage, output)
        return finish.reason

    def complete(self, cancellation: Cancellation) -> tuple[str, FinishReason]:
        """Wait for the whole reply, and return it with its finish reason."""
        extractor, pieces = ReplyExtractor(self._model.chat_format.reply_rules), list[str]()
        reason = self.stream(cancellation, extractor, pieces.append)
        return "".join(pieces) + extractor.finish(), reason

    def _record_usage(self, reported: Usage | None, output: list[str]) -> None:
        if reported and self._was_truncated(reported.prompt_tokens):
            metrics.truncations.labels("server").inc()
            log.warning(
                "prompt_truncated_by_server",
                model=self._model.name,
                sent_tokens=self._prompt.tokens,
                server_tokens=reported.prompt_tokens,
                advice="Raise the server's window, or lower context_tokens to match it.",
            )
        count = self._model.chat_format.counter.count
        self.reported_usage = reported
        self.usage = usage = reported or Usage(self._prompt.tokens, count(repair_text("".join(output))))
        metrics.tokens.labels(self._model.name, "prompt").inc(usage.prompt_tokens)
        metrics.tokens.labels(self._model.name, "reply").inc(usage.reply_tokens)
        metrics.tokens.labels(self._model.name, "cached").inc(usage.cached_tokens)

    def _was_truncated(self, server_tokens: int) -> bool:
        if 2 * server_tokens >= self._prompt.tokens or self._prompt.tokens - server_tokens < MIN_TRUNCATED_TOKENS:
            return False
        # For Chinese, the estimate can be three times the real count. So with it, compare the characters as well.
        characters = sum(len(message.content) for message in self._prompt.messages)
        return self._model.chat_format.tokenizer.name != Estimate.name or server_tokens < characters / 4
