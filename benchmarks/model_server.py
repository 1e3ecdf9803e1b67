"""A model that costs nothing. The model's name is the pause between its 150 tokens, in seconds.

If it is offered tools, it answers each message with one call first. Its route `/tool` is that tool, and `/pause` sets
the pause for every model. Given a file's name after its port, it speaks TLS, and writes its certificate there.
"""

import asyncio
import itertools
import re
import sys
from functools import cache
from pathlib import Path

import orjson

from benchmarks.text import TOKENS_OUT
from benchmarks.workload import TURNS, tokens
from tests.support.tls import server_context

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\n%s\r\n\r\n"
ENVELOPE = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": "instant"}
REPLIES, CALL_IDS = itertools.cycle(reply for _, reply in TURNS), itertools.count()
overrides = {}


def whole(document):
    body = orjson.dumps(document)
    return HEAD % (b"application/json", b"Content-Length: %d" % len(body)) + body


def event(delta, finish=None):
    return b"data: %s\n\n" % orjson.dumps(
        ENVELOPE | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
    )


def prepared(message, deltas, finish):
    """An answer as one JSON document, and as a stream with a delta in each chunk."""
    events = [*map(event, deltas), event({}, finish) + b"data: [DONE]\n\n", b""]
    chunks = [b"%x\r\n%s\r\n" % (len(it), it) for it in events]
    chunks[0] = HEAD % (b"text/event-stream", b"Transfer-Encoding: chunked") + chunks[0]
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    return whole(ENVELOPE | {"choices": [choice]}), chunks


@cache
def reply(text):
    return prepared({"content": text}, [{"content": token} for token in tokens(text)], "stop")


def call():
    function = {"name": "look_up", "arguments": '{"order": "A-1042"}'}
    delta = {"tool_calls": [{"index": 0, "id": f"call_{next(CALL_IDS)}", "type": "function", "function": function}]}
    return prepared({"content": None, **delta}, [delta], "tool_calls")


def write_slowly(transport, chunks, began, pause, index=0):
    """Send whatever is due, so that the model keeps its pace however late this is called."""
    loop = asyncio.get_running_loop()
    due = max(index + 1, int((loop.time() - began) / pause))
    if not transport.is_closing():
        transport.write(b"".join(chunks[index : due if due < TOKENS_OUT else None]))
        if due < TOKENS_OUT:
            loop.call_at(began + pause * (due + 1), write_slowly, transport, chunks, began, pause, due)


async def serve(reader, writer):
    loop = asyncio.get_running_loop()
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            request = orjson.loads(await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1])))
            if head.startswith(b"POST /tool"):
                writer.write(whole({"order": "A-1042", "status": "shipped"}))
                continue
            if head.startswith(b"POST /pause"):
                overrides.update(request)
                writer.write(whole({}))
                continue
            must_call = request.get("tools") and request["messages"][-1]["role"] == "user"
            document, chunks = call() if must_call else reply(next(REPLIES))
            if pause := overrides.get("seconds") or float(request["model"]):
                loop.call_later(pause, write_slowly, writer.transport, chunks, loop.time(), pause)
            else:
                writer.write(b"".join(chunks) if request.get("stream") else document)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main(port, certificate=None):
    tls = certificate and server_context(Path(certificate))
    for _, text in TURNS:
        reply(text)
    await (await asyncio.start_server(serve, "127.0.0.1", int(port), backlog=4096, ssl=tls)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
