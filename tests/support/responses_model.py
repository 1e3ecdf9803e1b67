"""Behaviours of the scripted model for OpenAI's Responses API."""

from tests.support.model import data, writes

USAGE = {"input_tokens": 900, "output_tokens": 30, "input_tokens_details": {"cached_tokens": 800}}
USAGE["output_tokens_details"] = {"reasoning_tokens": 20}


def responds(*events, last="completed", **response):
    final = {"type": f"response.{last}", "response": {"status": last, "usage": USAGE, "output": []} | response}
    return writes(*map(data, [{"type": "response.created"}, *events, final]))


def delta(kind, text):
    return {"type": f"response.{kind}.delta", "delta": text}


def message(text, phase):
    """The events of one message."""
    item = {"type": "message", "role": "assistant", "phase": phase, "content": []}
    whole = item | {"content": [{"type": "output_text", "text": text}]}
    added, done = (
        {"type": f"response.output_item.{name}", "item": it} for name, it in [("added", item), ("done", whole)]
    )
    return [added, delta("output_text", text), done]


def says(text):
    return responds(delta("output_text", text), usage=None)
