"""A model that costs nothing. The model's name is the pause between its 150 tokens, in seconds."""

import asyncio
import itertools
import json
import re
import sys

from benchmarks.text import TOKENS_OUT, words

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\n%s\r\n\r\n"
ENVELOPE = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": "instant"}


def event(delta, finish=None):
    chunk = ENVELOPE | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def prepared(text):
    """The reply as one JSON answer, and as a stream with a token in each chunk."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    body = json.dumps(ENVELOPE | {"choices": [choice]}).encode()
    events = [event({"content": word}) for word in re.findall(r" ?\w+", text)]
    chunks = [b"%x\r\n%s\r\n" % (len(it), it) for it in [*events, event({}, "stop") + b"data: [DONE]\n\n", b""]]
    chunks[0] = HEAD % (b"text/event-stream", b"Transfer-Encoding: chunked") + chunks[0]
    return HEAD % (b"application/json", b"Content-Length: %d" % len(body)) + body, chunks


REPLIES = itertools.cycle([prepared(words(TOKENS_OUT, f"reply {number}")) for number in range(101)])


async def serve(reader, writer):
    loop = asyncio.get_running_loop()
    try:
        while True:
            length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            request = json.loads(await reader.readexactly(int(length[1])))
            (whole, chunks), pause, began = next(REPLIES), float(request["model"]), loop.time()
            if not pause:
                writer.write(b"".join(chunks) if request.get("stream") else whole)
                continue
            for index, chunk in enumerate(chunks, 1):
                await asyncio.sleep(began + pause * min(index, TOKENS_OUT) - loop.time())
                writer.write(chunk)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main(port):
    await (await asyncio.start_server(serve, "127.0.0.1", port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
