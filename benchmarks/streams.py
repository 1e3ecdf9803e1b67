"""Many replies streaming at once on two workers, with default settings.

The argument `2500x5x125` means 2,500 streams at 5 tokens a second, of which 125 begin in each second. With `xtls` at
its end, the model is reached over TLS.
"""

import asyncio
import json
import re
import sys
import time
from collections import Counter
from functools import cached_property
from itertools import accumulate, cycle, pairwise
from statistics import median, quantiles

from benchmarks.rig import Line, ModelServer, cpu_seconds, megabytes, rig, table
from benchmarks.text import TOKENS_OUT
from benchmarks.workload import MESSAGES, tokens
from tests.support.node import Node


class Stream(asyncio.Protocol):
    """Keeps an answer's bytes, and the times of its request and of each block."""

    def __init__(self):
        self.blocks, self.times, self.began, self.ended = [], [], time.monotonic(), asyncio.Event()

    def data_received(self, data):
        self.blocks.append(data)
        self.times.append(time.monotonic())

    def connection_lost(self, _error):
        self.ended.set()

    @cached_property
    def text_times(self):
        return [when for when, block in zip(self.times, self.blocks, strict=True) if b"event: delta" in block]

    @cached_property
    def outcome(self):
        answer = b"".join(self.blocks)
        if error := re.search(rb'"code": ?"(\w+)"', answer):
            return f"{'failed' if b'event: start' in answer else 'refused'}: {error[1].decode()}"
        _, *deltas, done = [json.loads(data) for data in re.findall(rb"data: (.*)", answer)] or [{}, {}]
        reply = "".join(delta["text"] for delta in deltas) if done.get("status") == "completed" else ""
        return "whole" if reply == done.get("reply") and len(tokens(reply)) == TOKENS_OUT else "broken"


async def follow(port, request, delay):
    await asyncio.sleep(delay)
    stream = Stream()
    transport, _ = await asyncio.get_running_loop().create_connection(lambda: stream, "127.0.0.1", port)
    transport.write(request.replace(b"Host:", b"Connection: close\r\nHost:"))
    await stream.ended.wait()
    return stream


async def follow_all(port, requests, arrivals):
    return await asyncio.gather(*(follow(port, it, number / arrivals) for number, it in enumerate(requests)))


def p99(values):
    return quantiles(values, n=100)[98] if len(values) > 1 else ""


def start_node(stack, rate, tls):
    if not tls:
        return stack.node(workers=2, model={"name": str(1 / rate)})
    model = stack.cleanup.enter_context(ModelServer(tls=True))
    settings = stack.settings(workers=2, model={"name": str(1 / rate), "base_url": model.url})
    return stack.cleanup.enter_context(Node(settings, SSL_CERT_FILE=str(model.certificate)))


def measure(stack, load):
    count, rate, arrivals = map(int, load.split("x")[:3])
    node, requests = start_node(stack, rate, load.endswith("tls")), []
    for number, message in zip(range(count), cycle(MESSAGES)):
        with Line(node.port, f"user{number}") as line:
            path = f"/api/v1/sessions/{line.post('/api/v1/sessions', {})['id']}/turns"
            requests.append(line.request(path, {"message": message, "stream": True}))
    cpu = cpu_seconds(node.process)
    streams = asyncio.run(follow_all(node.port, requests, arrivals))
    cpu, memory = cpu_seconds(node.process) - cpu, sum(map(megabytes, node.workers()))
    node.stop()
    whole = [it for it in streams if it.outcome == "whole"]
    edges = sorted(edge for it in whole for edge in ((it.began, 1), (it.times[-1], -1)))
    gaps = [later - earlier for it in whole for earlier, later in pairwise(it.text_times)]
    return {
        "load": load,
        "most at once": max(accumulate(change for _, change in edges)),
        "outcomes": dict(Counter(it.outcome for it in streams)),
        "p99 duration ÷ the model's": p99([it.times[-1] - it.began for it in whole]) / (TOKENS_OUT / rate),
        "p99 first token, s": p99([it.text_times[0] - it.began for it in whole]),
        "median gap, s": median(gaps),
        "p99 gap, s": p99(gaps),
        "p99 refusal, s": p99([it.times[-1] - it.began for it in streams if it.outcome.startswith("refused")]),
        "workers' CPU per stream, ms": round(1000 * cpu / len(whole)),
        "their memory, MB": round(memory),
    }


def main(loads):
    with rig() as stack:
        rows = [measure(stack, load) for load in loads]
    table("Streams", rows[0], [row.values() for row in rows])


if __name__ == "__main__":
    main(sys.argv[1:] or ["250x5x125", "2500x5x125", "2500x5x125xtls", "3000x5x125", "6000x5x1000"])
