"""Tools that are Python functions. The schema of a call's arguments is made from the function's annotations."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json, to_jsonable_python

from chatsvc.concurrency import Cancellation, call_within
from chatsvc.domain.hooks import Document
from chatsvc.domain.languages import Localised
from chatsvc.domain.parts import Approver
from chatsvc.domain.tools import Invocation, Output, ToolContext, ToolDefinition, ToolError
from chatsvc.domain.validation import describe_errors
from chatsvc.prompts.json_schema import JsonSchema
from chatsvc.tools.tool import Tool


@dataclass(frozen=True)
class PythonTool:
    """A function that is registered as a tool."""

    name: str
    function: Callable[..., object]
    approval: Approver | None
    idempotent: bool
    timeout_seconds: float
    title: Localised | None
    is_private: bool
    forward_claims: Sequence[str]

    def build(self) -> Tool:
        """The tool. Raises TypeError if the function's parameters cannot be described to a model."""
        arguments, context_names = _parameters_of(self.function)
        schema = arguments.model_json_schema(schema_generator=_WithoutTitles)
        del schema["title"]
        return Tool(
            ToolDefinition(self.name, inspect.getdoc(self.function) or "", schema),
            JsonSchema(schema),
            partial(self._run, arguments, context_names),
            self.approval,
            self.idempotent,
            self.timeout_seconds,
            self.title,
            self.is_private,
            self.forward_claims,
        )

    def _run(
        self, arguments: type[BaseModel], context_names: list[str], invocation: Invocation, cancellation: Cancellation
    ) -> Output:
        call, user, session_id, turn, backend_metadata, claims = invocation
        try:
            parsed = arguments.model_validate_json(to_json(call.arguments))
        except ValidationError as error:
            return Output(f"The call was not run, because its arguments are not valid: {describe_errors(error)}", True)
        values = {field.alias or "": getattr(parsed, name) for name, field in arguments.model_fields.items()}
        values |= dict.fromkeys(context_names, ToolContext(user, session_id, turn, call.id, backend_metadata, claims))
        try:
            result = call_within(cancellation, partial(self.function, **values))
        except ToolError as error:
            return Output(str(error), is_error=True)
        is_documents = isinstance(result, list | tuple) and result and all(isinstance(it, Document) for it in result)
        return Output(to_jsonable_python({"context": result} if is_documents else result, serialize_unknown=True))


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats its property's name, and would take room in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _parameters_of(function: Callable[..., object]) -> tuple[type[BaseModel], list[str]]:
    """A model of the arguments that the language model gives, and the names of the parameters for a ToolContext."""
    hints: Mapping[str, Any] = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"The parameter '{name}' of {function.__name__} should be a named one, with a type.")
        if hints[name] is not ToolContext:
            default = ... if parameter.default is parameter.empty else parameter.default
            # Under its own name, a parameter such as `schema` would clash with an attribute of the model.
            fields[f"field_{len(fields)}"] = (hints[name], Field(default, alias=name))
    arguments = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
    return arguments, [name for name, hint in hints.items() if hint is ToolContext]
