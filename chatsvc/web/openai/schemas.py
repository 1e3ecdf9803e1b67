"""The objects that the routes under /v1 answer with, besides items and responses."""

import operator
from typing import Any, Literal

from pydantic import Field

from chatsvc.web.native.schema import Schema


class Model(Schema):
    """A profile."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "chatsvc"


class ModelList(Schema):
    """The profiles on offer."""

    object: Literal["list"] = "list"
    data: list[Model]


class Conversation(Schema):
    """A session."""

    id: str
    object: Literal["conversation"] = "conversation"
    created_at: int
    metadata: dict[str, Any]


class Deletion(Schema):
    """What has been deleted."""

    id: str
    object: Literal["conversation.deleted", "response.deleted", "file"]
    deleted: Literal[True] = True


class FileObject(Schema):
    """An upload."""

    id: str
    object: Literal["file"] = "file"
    filename: str
    bytes: int
    created_at: int
    purpose: Literal["user_data"] = "user_data"
    status: Literal["processed"] = "processed"
    warnings: tuple[str, ...]
    """Not OpenAI's: where its reading is incomplete or a guess."""


class CalledFunction(Schema):
    """A function's name, and its arguments as JSON."""

    name: str
    arguments: str


class ChatToolCall(Schema):
    """A call for the client to run."""

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Schema):
    """The assistant's message."""

    role: Literal["assistant"] = "assistant"
    content: str | None
    refusal: str | None
    reasoning_content: str | None = Field(None, exclude_if=operator.not_)
    tool_calls: list[ChatToolCall] = Field([], exclude_if=operator.not_)


ChatFinishReason = Literal["stop", "length", "content_filter", "tool_calls"]


class ChatChoice(Schema):
    """The one answer."""

    index: Literal[0] = 0
    message: ChatMessage
    logprobs: None = None
    finish_reason: ChatFinishReason


class ChatUsage(Schema):
    """The tokens that an answer took."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class ChatCompletion(Schema):
    """An answer to a list of messages."""

    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[ChatChoice]
    usage: ChatUsage
    metadata: dict[str, Any] | None = Field(None, exclude_if=operator.not_)
    notice: str | None = Field(None, exclude_if=operator.not_)
    """Why there is no reply, or that the model's server did not take the whole prompt."""
    omitted: dict[str, Any] | None = Field(None, exclude_if=operator.not_)
    """If the model did not get everything whole: how many earlier `turns`, and which `files`."""


class ChunkToolCall(ChatToolCall):
    """A call, which comes whole in one chunk."""

    index: int


class ChunkDelta(Schema):
    """What a chunk adds to the message. It has only the fields that it adds to."""

    role: Literal["assistant"] | None = Field(None, exclude_if=operator.not_)
    content: str | None = Field(None, exclude_if=operator.not_)
    refusal: str | None = Field(None, exclude_if=operator.not_)
    reasoning_content: str | None = Field(None, exclude_if=operator.not_)
    tool_calls: list[ChunkToolCall] = Field([], exclude_if=operator.not_)


class ChunkChoice(Schema):
    """A piece of the one answer."""

    index: Literal[0]
    delta: ChunkDelta
    logprobs: None
    finish_reason: ChatFinishReason | None


class ChatCompletionChunk(Schema):
    """The data of an event in the stream of a chat completion, which ends with `[DONE]`."""

    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: ChatUsage | None = Field(None, exclude_if=operator.not_)
    notice: str | None = Field(None, exclude_if=operator.not_)
    omitted: dict[str, Any] | None = Field(None, exclude_if=operator.not_)
    """If the model did not get everything whole: how many earlier `turns`, and which `files`."""
