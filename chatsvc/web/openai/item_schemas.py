"""Items, and the response that holds them. They meet both OpenAI's types and the Open Responses specification."""

import operator
from typing import Annotated, Any, Literal

from pydantic import Field, RootModel

from chatsvc.web.native.schema import Schema

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class InputText(Schema):
    """What the user wrote."""

    type: Literal["input_text"] = "input_text"
    text: str


class InputImage(Schema):
    """An image that the user attached. Its bytes are at `/v1/files/{file_id}/content`."""

    type: Literal["input_image"] = "input_image"
    file_id: str
    image_url: None = None
    detail: Literal["auto"] = "auto"


class InputFile(Schema):
    """A document that the user attached."""

    type: Literal["input_file"] = "input_file"
    file_id: str
    filename: str


class UrlCitation(Schema):
    """Where the text cites a source. One that has no address gets `source:` and its ID."""

    type: Literal["url_citation"] = "url_citation"
    url: str
    title: str
    start_index: int
    end_index: int


class OutputText(Schema):
    """What the model wrote."""

    type: Literal["output_text"] = "output_text"
    text: str
    annotations: list[UrlCitation] = []
    logprobs: list[Any] = []
    parsed: Any = Field(None, exclude_if=lambda value: value is None)
    """The text as JSON, if the request asked for that. Clients cannot tell so from the echoed format."""


class OutputRefusal(Schema):
    """The model's refusal."""

    type: Literal["refusal"] = "refusal"
    refusal: str


class SummaryText(Schema):
    """The model's reasoning."""

    type: Literal["summary_text"] = "summary_text"
    text: str


MessageContent = Annotated[InputText | InputImage | InputFile | OutputText | OutputRefusal, Field(discriminator="type")]


class MessageItem(Schema):
    """A message of the user or the assistant."""

    id: str
    type: Literal["message"] = "message"
    role: Literal["user", "assistant"]
    status: ItemStatus = "completed"
    content: list[MessageContent]


class ReasoningItem(Schema):
    """The model's reasoning. It is sent as a summary, the one form whose events every client knows."""

    id: str
    type: Literal["reasoning"] = "reasoning"
    summary: list[SummaryText]


class FunctionCallItem(Schema):
    """A call for the client to run."""

    id: str
    type: Literal["function_call"] = "function_call"
    status: ItemStatus = "completed"
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(Schema):
    """What the client's call gave."""

    id: str
    type: Literal["function_call_output"] = "function_call_output"
    status: ItemStatus = "completed"
    call_id: str
    output: str


Item = Annotated[MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem, Field(discriminator="type")]


class ConversationItem(RootModel[Item]):
    """An item of any type."""


class ItemList(Schema):
    """A page of items."""

    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str
    last_id: str
    has_more: bool


class ResponseUsage(Schema):
    """The tokens that a response took."""

    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseError(Schema):
    """Why a response failed."""

    code: Literal["server_error"] = "server_error"
    message: str


class ResponseObject(Schema):
    """An answer. The fields from `previous_response_id` on repeat its request."""

    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None
    model: str
    conversation: dict[Literal["id"], str] | None
    status: Literal["queued", "in_progress", "completed", "incomplete", "cancelled", "failed"]
    incomplete_details: dict[Literal["reason"], str] | None
    error: ResponseError | None
    notice: str | None = Field(None, exclude_if=operator.not_)
    """Why there is no reply, or that the model's server did not take the whole prompt."""
    omitted: dict[str, Any] | None = Field(None, exclude_if=operator.not_)
    """If the model did not get everything whole: how many earlier `turns`, and which `files`."""
    output: list[Item]
    usage: ResponseUsage | None
    previous_response_id: str | None = None
    instructions: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: None = None
    text: dict[str, Any] = {"format": {"type": "text"}}
    reasoning: dict[str, Any] | None = None
    temperature: float
    top_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    top_logprobs: int = 0
    max_output_tokens: int | None = None
    truncation: Literal["auto"] = "auto"
    store: bool = True
    background: bool = False
    service_tier: Literal["default"] = "default"
    metadata: dict[str, Any] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class _ResponseEvent(Schema):
    sequence_number: int


class ResponseStateEvent(_ResponseEvent):
    """The response has begun or ended."""

    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: ResponseObject


class OutputItemEvent(_ResponseEvent):
    """An item has begun or is complete."""

    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: Item


class _WithinItem(_ResponseEvent):
    output_index: int
    item_id: str


class ItemPartEvent(_WithinItem):
    """An item's one part has begun or is complete."""

    type: Literal[
        "response.content_part.added",
        "response.content_part.done",
        "response.reasoning_summary_part.added",
        "response.reasoning_summary_part.done",
    ]
    part: OutputText | OutputRefusal | SummaryText


class AnnotationEvent(_WithinItem):
    """The text cites a source."""

    type: Literal["response.output_text.annotation.added"]
    content_index: int
    annotation_index: int
    annotation: UrlCitation


class ItemDeltaEvent(_WithinItem):
    """An item's text or arguments have grown."""

    type: Literal[
        "response.output_text.delta",
        "response.refusal.delta",
        "response.reasoning_summary_text.delta",
        "response.function_call_arguments.delta",
    ]
    delta: str


class TextDoneEvent(_WithinItem):
    """An item's text is complete."""

    type: Literal["response.output_text.done", "response.reasoning_summary_text.done"]
    text: str


class RefusalDoneEvent(_WithinItem):
    """A refusal is complete."""

    type: Literal["response.refusal.done"]
    refusal: str


class ArgumentsDoneEvent(_WithinItem):
    """A call's arguments are complete."""

    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class ResponseEvent(
    RootModel[
        ResponseStateEvent
        | OutputItemEvent
        | ItemPartEvent
        | ItemDeltaEvent
        | AnnotationEvent
        | TextDoneEvent
        | RefusalDoneEvent
        | ArgumentsDoneEvent
    ]
):
    """The data of an event in the stream of a response."""
