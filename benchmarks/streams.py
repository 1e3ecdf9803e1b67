"""Many replies streaming at once on two workers, with default settings.

The argument `2500x5x125` means 2,500 streams at 5 tokens a second, of which 125 begin in each second.
"""

import asyncio
import json
import re
import sys
import time
from collections import Counter
from itertools import cycle, pairwise
from statistics import median, quantiles

from benchmarks.rig import Line, cpu_seconds, megabytes, rig, table
from benchmarks.text import TOKENS_OUT
from benchmarks.workload import MESSAGES, tokens


class Stream(asyncio.Protocol):
    """Keeps an answer's bytes, and the times of its request and of each block."""

    def __init__(self):
        self.blocks, self.times, self.ended = [], [time.monotonic()], asyncio.Event()

    def data_received(self, data):
        self.blocks.append(data)
        self.times.append(time.monotonic())

    def connection_lost(self, _error):
        self.ended.set()

    @property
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


def measure(stack, count, rate, arrivals):
    node, requests = stack.node(workers=2, model={"name": str(1 / rate)}), []
    for number, message in zip(range(count), cycle(MESSAGES)):
        with Line(node.port, f"user{number}") as line:
            path = f"/api/v1/sessions/{line.post('/api/v1/sessions', {})['id']}/turns"
            requests.append(line.request(path, {"message": message, "stream": True}))
    cpu = cpu_seconds(node.process)
    streams = asyncio.run(follow_all(node.port, requests, arrivals))
    cpu, memory = cpu_seconds(node.process) - cpu, sum(map(megabytes, node.workers()))
    node.stop()
    taken = [it.times for it in streams if not it.outcome.startswith("refused")]
    first_end = min(times[-1] for times in taken)
    return (
        f"{count} x {rate}, {arrivals} a second",
        sum(times[0] < first_end for times in taken),
        dict(Counter(it.outcome for it in streams)),
        quantiles([times[-1] - times[0] for times in taken], n=100)[98] / (TOKENS_OUT / rate),
        quantiles([it.times[1] - it.times[0] for it in streams], n=100)[98],
        round(1000 * median(later - earlier for times in taken for earlier, later in pairwise(times))),
        round(1000 * cpu / len(taken)),
        round(memory),
    )


def main(loads):
    head = ["streams x tokens/s", "open at once", "outcomes", "p99 duration ÷ the model's", "p99 first byte, s"]
    with rig() as stack:
        rows = (measure(stack, *map(int, load.split("x"))) for load in loads)
        table("Streams", [*head, "median gap, ms", "workers' CPU per stream, ms", "their memory, MB"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["250x5x125", "1000x5x125", "2500x5x125", "3000x5x125", "6000x5x1000"])
