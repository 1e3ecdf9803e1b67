"""Parses OpenAI's requests. A parameter that cannot be honoured is refused by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from chatsvc.domain.callers import Scope
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.messages import pair_into_turns, read_messages
from chatsvc.domain.requests import TurnOverrides, TurnRequest, TurnTarget
from chatsvc.domain.turns import PastTurn
from chatsvc.domain.validation import Name
from chatsvc.web.context import caller
from chatsvc.web.inputs import Body

OBJECT = {"content": {"application/json": {"schema": {"type": "object"}}}}
# These change nothing about a reply, and clients send them unasked.
_IGNORED = {"include", "metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_retention"}
_IGNORED |= {"safety_identifier", "service_tier", "store", "stream_options", "truncation", "user"}
# These are not supported, but may be sent with a value that asks for nothing unusual.
_DEFAULT_VALUES: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "top_logprobs": (0,),
    "tool_choice": ("auto", "none"),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "text": ({"format": {"type": "text"}},),
}


class GenerationRequest(Body):
    """The fields that chat completions and responses share."""

    model_config = ConfigDict(extra="allow")

    model: Name | None = None
    stream: bool | None = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            asks_for_nothing = not value and type(value) not in (int, float)  # zero is a value like any other
            if not asks_for_nothing and name not in _IGNORED and value not in _DEFAULT_VALUES.get(name, ()):
                raise ValueError(f"{name[:64]}: not supported; chatsvc answers with one reply, in text only")
        return self


@dataclass(frozen=True)
class ParsedMessages:
    """A request's list of messages, split into instructions, earlier turns and the new message."""

    instructions: str | None
    history: Sequence[PastTurn]
    message: str

    @classmethod
    def parse(cls, field: str, items: Sequence[object], instructions: str | None = None) -> "ParsedMessages":
        """Raises InvalidRequest, naming `field`, unless the items are whole turns followed by one user message."""
        try:
            messages = read_messages(items)
            dialogue = [message for message in messages if message.role != "system"]
            if not dialogue or dialogue[-1].role != "user":
                raise ValueError("not whole turns: the last message should be the user's")
            history = pair_into_turns(dialogue[:-1])
        except ValueError as error:
            raise InvalidRequest(f"{field}: {error}.") from None
        if history:
            caller().require(Scope.DEVELOPER, "Supplying history")
        system = [instructions, *(message.content for message in messages if message.role == "system")]
        return cls("\n\n".join(filter(None, system)) or None, history, dialogue[-1].content)

    def to_request(
        self, target: TurnTarget, body: GenerationRequest, reply_tokens: int | None, idempotency_key: str | None
    ) -> TurnRequest:
        """The request for the turn that answers these messages."""
        return TurnRequest(
            target,
            self.message,
            history=self.history,
            idempotency_key=idempotency_key,
            overrides=TurnOverrides(self.instructions, body.temperature, body.top_p, reply_tokens),
            profile=body.model,
        )
