"""What chat completions and responses ask for. A parameter is passed on to the model, or refused by name."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.requests import TurnOverrides
from chatsvc.domain.tools import MAX_TOOLS, NO_PARAMETERS, TOOL_NAME, ToolDefinition
from chatsvc.domain.validation import JsonObject, Metadata, Name, Text
from chatsvc.web.inputs import Body

Items = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
MAX_STOP_STRINGS = 16

# These change nothing about a reply, and clients send them unasked.
_IGNORED = {"include", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"}
_IGNORED |= {"service_tier", "store", "stream_options", "truncation", "user"}
# These are not supported, but may be sent with a value that asks for nothing unusual.
_DEFAULT_VALUES: dict[str, tuple[Any, ...]] = {"n": (1,), "top_logprobs": (0,), "modalities": (["text"],)}


class Option(Body):
    """An object within a request. Chat completions nest its fields under the name of its type, and responses do not."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _unnest(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(nested := value.get(str(value.get("type"))), dict):
            return {**nested, "type": value["type"]}
        return value


class FunctionTool(Option):
    """A tool that the caller runs. In chat completions, its other fields are under `function`."""

    type: str = "function"
    name: Annotated[str, Field(pattern=f"^{TOOL_NAME}$")] | None = None
    description: Annotated[Text, Field(max_length=20_000)] | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    """Arguments are checked against `parameters` either way."""
    function: dict[str, Any] | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type != "function":
            raise ValueError(f"tools of type {self.type[:40]!r} are not supported, only functions")
        if not self.name:
            raise ValueError("a function needs a name")
        return self


class ToolChoice(Option):
    """One function that must be called, or the only ones that may be."""

    type: Literal["function", "allowed_tools"]
    name: Name | None = None
    function: dict[str, Any] | None = None
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)


class ReplyFormat(Option):
    """Asks for JSON. In chat completions, the schema and its name are under `json_schema`."""

    type: Literal["text", "json_object", "json_schema"]
    description: Text | None = None
    reply_schema: JsonObject | None = Field(None, alias="schema")
    name: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = None

    def to_schema(self) -> dict[str, Any] | None:
        """The JSON Schema that the reply must meet."""
        if self.type == "text":
            return None
        described = {"description": self.description} if self.description else {}
        return described | (self.reply_schema or {"type": "object"})


class GenerationRequest(Body):
    """The fields that chat completions and responses share."""

    model_config = ConfigDict(extra="allow")

    model: Name | None = None
    stream: bool | None = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[Text, Field(max_length=100)] | list[Annotated[Text, Field(max_length=100)]] | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    metadata: Metadata | None = None
    """It comes back with the answer."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_objects(cls, body: Any) -> Any:
        return {name: value for name, value in body.items() if value != {}} if isinstance(body, dict) else body

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if isinstance(self.stop, list) and len(self.stop) > MAX_STOP_STRINGS:
            raise ValueError(f"stop: it has {len(self.stop)} strings; the limit is {MAX_STOP_STRINGS}")
        for name, value in (self.model_extra or {}).items():
            asks_for_nothing = not value and type(value) not in (int, float)  # zero is a value like any other
            if not asks_for_nothing and name not in _IGNORED and value not in _DEFAULT_VALUES.get(name, ()):
                raise ValueError(f"{name[:64]}: not supported")
        return self

    def to_overrides(
        self,
        reply_tokens: int | None,
        reply_format: ReplyFormat | None,
        effort: Effort | None,
        verbosity: Verbosity | None,
        instructions: str | None = None,
    ) -> TurnOverrides:
        """What this request changes about its turn, given the values that the two protocols name differently."""
        parameters = {
            "seed": self.seed,
            "frequency_penalty": self.frequency_penalty or None,  # chat UIs send a penalty of 0 unasked
            "presence_penalty": self.presence_penalty or None,
            "reasoning_effort": effort,
            "verbosity": verbosity,
        }
        tools, mode, required_tool = self._tool_use()
        return TurnOverrides(
            instructions=instructions,
            temperature=self.temperature,
            top_p=self.top_p,
            reply_tokens=reply_tokens,
            tools=tuple(map(_definition, tools)) or None,
            reply_schema=reply_format.to_schema() if reply_format else None,
            stop=tuple(filter(None, self.stop if isinstance(self.stop, list) else [self.stop])) or None,
            parameters={name: value for name, value in parameters.items() if value is not None} or None,
            tool_choice=mode if tools and mode != "auto" else None,
            required_tool=required_tool,
            parallel_tool_calls=self.parallel_tool_calls if tools else None,
        )

    def _tool_use(self) -> tuple[Sequence[FunctionTool], Literal["auto", "none", "required"], str | None]:
        """The tools that the model may call, whether it has to, and which one if it has no choice."""
        tools, choice = self.tools or [], self.tool_choice or "auto"
        if isinstance(choice, str):
            if choice == "required" and not tools:
                raise InvalidRequest("tool_choice: 'required' needs tools.")
            return tools, choice, None
        named = {choice.name} if choice.type == "function" else {tool.name for tool in choice.tools}
        if not named <= {tool.name for tool in tools}:
            raise InvalidRequest("tool_choice: it should name functions that are among the tools.")
        if choice.type == "function":
            return tools, "required", choice.name
        return [tool for tool in tools if tool.name in named], choice.mode, None


def _definition(tool: FunctionTool) -> ToolDefinition:
    return ToolDefinition(tool.name or "", tool.description or "", tool.parameters or NO_PARAMETERS)
