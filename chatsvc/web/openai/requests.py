"""Reads OpenAI's requests. What cannot be honoured is refused by name, never ignored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from chatsvc.chat.events import Ask, Steering
from chatsvc.chat.following import Following
from chatsvc.domain import PastTurn, Scope
from chatsvc.errors import InvalidRequest
from chatsvc.prompts.roles import read_messages, whole_turns
from chatsvc.web.context import caller, service
from chatsvc.web.inputs import Body

OBJECT = {"content": {"application/json": {"schema": {"type": "object"}}}}
# These change nothing about a reply, and clients send them unasked.
_HARMLESS = {"include", "metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_retention"}
_HARMLESS |= {"safety_identifier", "service_tier", "store", "stream_options", "truncation", "user"}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "text": ({"format": {"type": "text"}},),
}


class Generation(Body):
    model_config = ConfigDict(extra="allow")

    stream: bool | None = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)

    @model_validator(mode="after")
    def _nothing_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and name not in _HARMLESS and value not in _NEUTRAL.get(name, ()):
                raise ValueError(f"{name[:64]}: not supported; chatsvc answers with one reply, in text only")
        return self


@dataclass(frozen=True)
class Exchange:
    """A list of messages, taken apart."""

    instructions: str | None
    history: Sequence[PastTurn]
    message: str

    @classmethod
    def read(cls, field: str, items: Sequence[object], instructions: str | None = None) -> "Exchange":
        try:
            messages = read_messages(items)
            said = [message for message in messages if message.role != "system"]
            if not said or said[-1].role != "user":
                raise ValueError("not whole turns: the last message should be the user's")
            history = whole_turns(said[:-1])
        except ValueError as error:
            raise InvalidRequest(f"{field}: {error}.") from None
        if history:
            caller().require(Scope.DEVELOPER, "Supplying history")
        system = [instructions, *(message.content for message in messages if message.role == "system")]
        return cls("\n\n".join(filter(None, system)) or None, history, said[-1].content)

    def ask(self, body: Generation, profile: str | None, reply_tokens: int | None, idempotency_key: str | None) -> Ask:
        steering = Steering(self.instructions, body.temperature, body.top_p, reply_tokens)
        return Ask(self.message, idempotency_key=idempotency_key, steering=steering, profile=profile)

    def start(self, ask: Ask, session_id: str | None) -> Following:
        if not session_id:
            return service().pipeline.start_session(caller(), ask.profile or "default", ask, self.history)
        return service().pipeline.start(caller(), session_id, ask, self.history)
