"""`/v1/models` and `/v1/chat/completions`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from flask import Response
from pydantic import Field

from chatsvc.domain.errors import NotFound
from chatsvc.domain.parts import TextKind, TextPart, ToolCall, as_text, reply_of
from chatsvc.domain.requests import ExistingSession, NewSession
from chatsvc.domain.text import without_spaces
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import Name
from chatsvc.turns.stream import TurnHandle
from chatsvc.web import openapi, sse
from chatsvc.web.adapter.answers import Answer
from chatsvc.web.adapter.files import RequestFiles
from chatsvc.web.adapter.requests import parse_messages, turn_request
from chatsvc.web.adapter.streams import StreamAdapter
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Idempotent, Parameters
from chatsvc.web.openai import schemas
from chatsvc.web.openai.ids import answer_name
from chatsvc.web.openai.requests import Effort, GenerationRequest, Items, ReplyFormat, Verbosity
from chatsvc.web.retries import openai_attempt

routes = blueprint("OpenAI chat", "/v1")
_DELTA_FIELDS: dict[TextKind, str] = {"text": "content", "refusal": "refusal", "reasoning": "reasoning_content"}


class ChatCompletionRequest(GenerationRequest):
    """OpenAI's request for a chat completion."""

    model: Name
    messages: Items = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    response_format: ReplyFormat | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    stream_options: dict[str, Any] | None = None


class InSession(Idempotent):
    """The headers of a chat completion."""

    session_id: str | None = Field(None, alias="X-Session-Id")
    """The session to continue. Unset: the one that the history is recognised as, or a new one. Its ID comes back in
    this header."""


class ModelPath(Parameters):
    """A path that names a profile."""

    model: str


@routes.get("/models", responses={200: schemas.ModelList})
def list_models() -> Response:
    """List the profiles on offer, as models."""
    return json_response(schemas.ModelList(data=_models()))


@routes.get("/models/<model>", responses={200: schemas.Model})
def get_model(path: ModelPath) -> Response:
    """Read one profile, as a model."""
    if not (found := next((model for model in _models() if model.id == path.model), None)):
        raise NotFound("There is no such model; /v1/models lists the profiles on offer.")
    return json_response(found)


@routes.post(
    "/chat/completions", responses={200: openapi.json_or_stream(schemas.ChatCompletion, schemas.ChatCompletionChunk)}
)
def create_chat_completion(header: InSession, body: ChatCompletionRequest) -> Response:
    """Take a turn, or go on with one that is waiting for tool results. See the profile's `allow`."""
    target = ExistingSession(header.session_id) if header.session_id else NewSession(body.model, "messages")
    reply_tokens = body.max_completion_tokens or body.max_tokens
    overrides = body.to_overrides(reply_tokens, body.response_format, body.reasoning_effort, body.verbosity)
    messages = parse_messages("messages", body.messages)
    request = turn_request("messages", messages, RequestFiles(), target, overrides, body.model, may_continue=True)
    request = replace(request, idempotency_key=header.idempotency_key, attempt=openai_attempt())
    known = _KnownText(next(it.text for it in reversed(messages) if it.role != "system") if request.continues else "")
    if body.stream:
        handle = service().pipeline.start(caller(), request)
        with_usage = bool((body.stream_options or {}).get("include_usage"))
        chunks = _Chunks(handle, request.first_step(handle.turn), known, with_usage=with_usage)
        return chunks.response({"X-Session-Id": handle.session.id})
    turn = service().pipeline.run(caller(), request)
    response = json_response(_completion(Answer.for_caller(turn, request.first_step(turn)), known, body.metadata))
    response.headers["X-Session-Id"] = turn.session_id
    return response


class _KnownText:
    """The start of a reply that the client has already, and to which it will add what it is sent."""

    def __init__(self, text: str) -> None:
        self._known, self._seen = without_spaces(text), 0  # clients trim and reflow

    def skip(self, text: str) -> str:
        """What is new in the reply's next piece. If a hook has put another text in its place, that is all of it."""
        for index, character in enumerate(text):
            if self._seen == len(self._known):
                return text[index:]
            if character == self._known[self._seen]:
                self._seen += 1
            elif not character.isspace():
                self._seen = len(self._known)
                return f"\n\n{text}"
        return ""


class _Chunks(StreamAdapter):
    """Writes `ChatCompletionChunk`s. There is one for each piece of text, so they are plain dictionaries."""

    def __init__(self, handle: TurnHandle, first_step: int, known: _KnownText, *, with_usage: bool) -> None:
        super().__init__(handle, first_step)
        self._head = {**_head(Answer(handle.turn, first_step)), "object": "chat.completion.chunk"}
        self._with_usage = with_usage
        self._call_count = 0
        self._known = known
        self._last_text: TextPart | None = None

    def start(self, turn: Turn) -> Iterator[str]:
        yield self._chunk({"role": "assistant", "content": ""})

    def text_delta(self, part: TextPart, text: str) -> Iterator[str]:
        if part.type == "text":
            is_new_paragraph = self._last_text and self._last_text.paragraph != part.paragraph
            text, self._last_text = self._known.skip(f"\n\n{text}" if is_new_paragraph else text), part
        yield self._chunk({_DELTA_FIELDS[part.type]: text})

    def call(self, call: ToolCall) -> Iterator[str]:
        if call.by_caller:
            yield self._chunk({"tool_calls": [{"index": self._call_count, **_tool_call(call).model_dump()}]})
            self._call_count += 1

    def finish(self, turn: Turn) -> Iterator[str]:
        answer = Answer(turn, self.first_step)
        if error := answer.error:
            fields = {"code": error.code, "message": error.message, "type": "server_error", "param": None}
            yield sse.event({"error": fields})
        else:
            self._head |= {name: it for name, it in (("notice", answer.notice), ("omitted", answer.omitted)) if it}
            yield self._chunk({}, _finish_reason(answer))
            if self._with_usage:
                yield sse.event(self._head | {"choices": [], "usage": _usage(answer).model_dump()})
        yield sse.END

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return sse.event(self._head | {"choices": [choice]})


def _models() -> list[schemas.Model]:
    return [schemas.Model(id=profile.name) for profile in service().profiles.offered_to(caller())]


def _completion(answer: Answer, known: _KnownText, metadata: dict[str, Any] | None) -> schemas.ChatCompletion:
    texts = [part for part in answer.content if isinstance(part, TextPart)]
    text, refusal = (reply_of([part for part in texts if part.type == kind]) for kind in ("text", "refusal"))
    message = schemas.ChatMessage(
        content=known.skip(text) or answer.stand_in_reply or (None if refusal or answer.calls else ""),
        refusal=refusal or None,
        reasoning_content="".join(part.text for part in texts if part.type == "reasoning"),
        tool_calls=list(map(_tool_call, answer.calls)),
    )
    choice = schemas.ChatChoice(message=message, finish_reason=_finish_reason(answer))
    return schemas.ChatCompletion(
        **_head(answer),
        choices=[choice],
        usage=_usage(answer),
        metadata=metadata,
        notice=answer.notice,
        omitted=answer.omitted,
    )


def _head(answer: Answer) -> dict[str, Any]:
    created = int(answer.turn.created_at.timestamp())
    return {"id": f"chatcmpl-{answer_name(answer)}", "created": created, "model": answer.turn.profile}


def _tool_call(call: ToolCall) -> schemas.ChatToolCall:
    function = schemas.CalledFunction(name=call.name, arguments=as_text(call.arguments))
    return schemas.ChatToolCall(id=call.id, function=function)


def _finish_reason(answer: Answer) -> schemas.ChatFinishReason:
    return "tool_calls" if answer.calls else answer.finish_reason or "stop"


def _usage(answer: Answer) -> schemas.ChatUsage:
    usage = answer.usage
    return schemas.ChatUsage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.reply_tokens,
        total_tokens=usage.total,
        prompt_tokens_details={"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens},
        completion_tokens_details={"reasoning_tokens": usage.reasoning_tokens},
    )
