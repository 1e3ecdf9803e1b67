"""Helpers for OpenAI's protocols, for tests that need no SDK."""

import base64
import json
from dataclasses import dataclass, field

from tests.support.api import Api, Chat, ok

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "The weather in a city.", "parameters": CITY}
CHAT_WEATHER = {"type": "function", "function": {name: WEATHER[name] for name in ("name", "description", "parameters")}}


def said(text):
    return [{"role": "user", "content": text}]


def replied(text):
    return [{"role": "assistant", "content": text}]


def output(call, text):
    return {"type": "function_call_output", "call_id": call["call_id"], "output": text}


def data_url(content, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def respond(api, **body):
    return ok(api.post("/v1/responses", **body))


def text_of_response(response):
    return "".join(part.get("text", "") for item in response["output"] for part in item.get("content", ()))


@dataclass
class ResendingClient:
    """Keeps its own history and sends all of it each time, as chat UIs do."""

    api: Api
    messages: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    session_id: str | None = None

    def try_sending(self, messages):
        return self.api.post("/v1/chat/completions", **{"model": "default", "messages": messages} | self.options)

    def send(self, *new):
        """Returns the assistant's message."""
        response = self.try_sending([*self.messages, *new])
        answer = ok(response)["choices"][0]["message"]
        self.messages, self.session_id = [*self.messages, *new, answer], response.headers["X-Session-Id"]
        return answer

    def say(self, *texts):
        for text in texts:
            self.send(*said(text))
        return self

    def answer_calls(self, result="sunny"):
        calls = self.messages[-1]["tool_calls"]
        return self.send(*({"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls))

    def back_to(self, count):
        """Another client, which has only the first `count` messages."""
        return ResendingClient(self.api, json.loads(json.dumps(self.messages[:count])), self.options)

    @property
    def chat(self):
        return Chat(self.api, self.session_id)

    @property
    def stored(self):
        return [turn["message"] for turn in self.chat.turns()]
