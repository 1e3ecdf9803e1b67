"""One request to a model, from a prompt to the reply without tags."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from chatsvc import metrics, tracing
from chatsvc.concurrency import Cancellation, DeadlineExceeded
from chatsvc.domain.errors import ModelError, ModelTimeout
from chatsvc.domain.parts import OutputKind
from chatsvc.domain.text import repair_text
from chatsvc.domain.turns import Usage
from chatsvc.models.backend import (
    Commentary,
    CompletionRequest,
    Finish,
    PromptTooLong,
    Refusal,
    RequestRefused,
    Sampling,
)
from chatsvc.models.catalog import Model
from chatsvc.models.spans import model_span
from chatsvc.models.truncation import check_for_truncation
from chatsvc.prompts.assembly import Prompt
from chatsvc.prompts.extraction import ReplyExtractor

# A server that counts this many more tokens than its output could have has kept reasoning back.
MIN_HIDDEN_REASONING = 256
# All the output of one request, reasoning included, may be this many times the longest reply.
OUTPUT_PER_REPLY = 5

# Takes a piece of output. An empty piece says only that the model is at work.
Emit = Callable[[OutputKind, str], None]


class ModelCall:
    """Sends one prompt, and accounts for the tokens that it used."""

    def __init__(self, model: Model, prompt: Prompt, sampling: Sampling) -> None:
        self.model = model
        self._prompt = prompt
        # A chat server knows where its model stops, and some refuse the parameter.
        stop = model.chat_format.reply_rules.stop if prompt.text is not None else model.settings.stop or ()
        self._request = CompletionRequest(
            prompt.messages,
            prompt.text,
            (*sampling.stop, *stop),
            sampling,
            prompt.format.tools,
            prompt.inputs.must_answer,
            prompt.inputs.files,
            prompt.stable_messages,
        )
        self.usage = Usage()  # the server's figures, or else our own; it is set even if the call fails
        self.reported_usage: Usage | None = None
        self.met_stop_string = False
        self.was_truncated = False  # the server read only a part of the prompt

    def stream(self, cancellation: Cancellation, extractor: ReplyExtractor, emit: Emit) -> Finish:
        """Pass the reasoning and the reply to `emit` piece by piece, and return how the output ended.

        A model that ignores its cap is stopped once it has passed `max_reply_chars`, and the reason is then `length`.
        """
        sampling, operation = self._request.sampling, "chat" if self._prompt.text is None else "text_completion"
        settings = self.model.settings
        with model_span(operation, settings, max_tokens=sampling.max_tokens, temperature=sampling.temperature) as span:
            try:
                finish = self._stream(cancellation, extractor, emit)
            finally:
                tracing.note_usage(span, self.usage)
            span.set_attribute("gen_ai.response.finish_reasons", ["tool_calls" if finish.calls else finish.reason])
            return finish

    def complete(self, cancellation: Cancellation) -> tuple[str, Finish]:
        """Wait for the whole reply, and return it with how it ended."""
        extractor, pieces = ReplyExtractor(self.model.chat_format.reply_rules), list[str]()
        finish = self.stream(cancellation, extractor, lambda kind, text: pieces.append(text if kind == "text" else ""))
        return "".join(pieces) + extractor.finish(cut_off=finish.reason != "stop"), finish

    def _stream(self, cancellation: Cancellation, extractor: ReplyExtractor, emit: Emit) -> Finish:
        if self.model.settings.echo and self._prompt.text:
            extractor.expect_echo(self._prompt.text)
        output, reasoning = list[str](), list[str]()
        max_chars = self.model.max_reply_chars
        finish, output_left = Finish("stop"), OUTPUT_PER_REPLY * max_chars + len(self._prompt.text or "")
        try:
            with closing(self.model.backend.stream(self._request, cancellation)) as pieces:
                for piece in pieces:
                    if isinstance(piece, Finish):
                        finish = piece
                        output += [call.name + call.arguments for call in finish.calls]
                        continue
                    output.append(raw := (piece if isinstance(piece, str) else piece.text)[: output_left + 1])
                    kind: OutputKind = "text"
                    if isinstance(piece, str):
                        text, thought = extractor.feed(raw), extractor.take_reasoning()
                    elif isinstance(piece, Refusal | Commentary):
                        kind = "refusal" if isinstance(piece, Refusal) else "commentary"
                        text, thought = repair_text(raw), ""
                    else:
                        self.model.reasoning.known_to_reason = True
                        extractor.note_separate_reasoning()
                        text, thought = "", repair_text(raw)
                    if thought:
                        reasoning.append(thought)
                        emit("reasoning", thought)
                    emit(kind, text)
                    max_chars, output_left = max_chars - len(text), output_left - len(raw)
                    if max_chars < 0 or output_left < 0:
                        finish = Finish("length")
                        break
                    if extractor.stopped:
                        self.met_stop_string = True
                        break
            self.model.health.note_success()
            self.model.limits.note_reply(finish.usage.prompt_tokens if finish.usage else 0)
        except DeadlineExceeded:
            self.model.health.note_failure()
            seconds = cancellation.timeout_seconds
            raise ModelTimeout(f"The model did not finish its reply within {seconds:g} seconds.") from None
        except ModelError as error:
            self.model.health.note_failure(counts=not isinstance(error, RequestRefused))
            if isinstance(error, PromptTooLong):
                self.model.limits.note_overflow(error.window)
            raise
        finally:
            if finish.usage or any(output):
                self._record_usage(finish.usage, output, reasoning)
        if extractor.saw_reasoning or self._reasoned_unseen(finish, output):
            self.model.reasoning.known_to_reason = True
        return finish

    def _reasoned_unseen(self, finish: Finish, output: list[str]) -> bool:
        """Whether the server says so, or has used up tokens that it did not send."""
        if finish.reason == "length" and not any(output):
            return True
        if not (usage := finish.usage):
            return False
        most_seen = sum(len(piece.encode(errors="replace")) for piece in output)  # a token has a byte at least
        return bool(usage.reasoning_tokens) or usage.reply_tokens > most_seen + MIN_HIDDEN_REASONING

    def _record_usage(self, reported: Usage | None, output: list[str], reasoning: list[str]) -> None:
        if reported:
            self.was_truncated = check_for_truncation(self.model, self._prompt, reported.prompt_tokens)
        count = self.model.chat_format.counter.count
        self.reported_usage = reported
        usage = reported or Usage(self._prompt.tokens, count(repair_text("".join(output))))
        if reasoning and not usage.reasoning_tokens:
            usage = replace(usage, reasoning_tokens=min(usage.reply_tokens, count("".join(reasoning))))
        self.usage = usage
        metrics.tokens.labels(self.model.name, "prompt").inc(usage.prompt_tokens)
        metrics.tokens.labels(self.model.name, "reply").inc(usage.reply_tokens)
        metrics.tokens.labels(self.model.name, "cached").inc(usage.cached_tokens)
        for kind, tokens in (("reasoning", usage.reasoning_tokens), ("cache_write", usage.cache_write_tokens)):
            if tokens:
                metrics.tokens.labels(self.model.name, kind).inc(tokens)
