"""Behaviours of the scripted model for Anthropic's Messages API."""

import json

from tests.support.model import refuses as refuses_with

USAGE = {"input_tokens": 0, "output_tokens": 0}  # which makes the service count for itself


def text(*pieces):
    return {"type": "text", "text": ""}, [{"type": "text_delta", "text": it} for it in pieces]


def thinking(thought, signature):
    deltas = [{"type": "thinking_delta", "thinking": thought}, {"type": "signature_delta", "signature": signature}]
    return {"type": "thinking", "thinking": "", "signature": ""}, deltas


def redacted(data):
    return {"type": "redacted_thinking", "data": data}, []


def tool_use(call_id, name, arguments):
    written = json.dumps(arguments) if arguments else ""
    deltas = [{"type": "input_json_delta", "partial_json": it} for it in ("", written[:5], written[5:])]
    return {"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas


def events(*blocks, stop="end_turn", usage=USAGE):
    """The events of one message, whose `blocks` are each a start and its deltas."""
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    yield {"type": "message_start", "message": head | {"usage": usage | {"output_tokens": 0}}}
    for index, (start, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": it} for it in deltas)
        yield {"type": "content_block_stop", "index": index}
    totals = {name: value for name, value in usage.items() if name.startswith("output")}
    yield {"type": "message_delta", "delta": {"stop_reason": stop, "stop_sequence": None}, "usage": totals}
    yield {"type": "message_stop"}


def streams(sent):
    """Sends these events, with a ping after the first."""
    first, *rest = sent

    def behave(wire):
        wire.begin()
        for event in (first, {"type": "ping"}, *rest):
            wire.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
        wire.write(b"")

    behave.events = [first, *rest]
    return behave


def answers(*blocks, **options):
    return streams(events(*blocks, **options))


def says(*pieces, **options):
    return answers(text(*pieces), **options)


def error(kind, message):
    return {"type": "error", "error": {"type": kind, "message": message}}


def refuses(status, kind, message):
    return refuses_with(status, error(kind, message))
