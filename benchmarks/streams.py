"""Many replies streaming at once on two workers. The argument `2000x5` means 2,000 at 5 tokens a second."""

import asyncio
import json
import re
import sys
from collections import Counter
from statistics import quantiles

from benchmarks.rig import BARE, Line, rig, table
from benchmarks.text import TOKENS_OUT, message

ARRIVALS_PER_SECOND = 125


async def follow(port, request, delay):
    """The answer's bytes, and the times of its request and its end."""
    loop = asyncio.get_running_loop()
    await asyncio.sleep(delay)
    began = loop.time()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request.replace(b"Host:", b"Connection: close\r\nHost:"))
    answer = await reader.read()
    writer.close()
    return answer, began, loop.time()


async def all_at_once(port, requests):
    return await asyncio.gather(*(follow(port, it, n / ARRIVALS_PER_SECOND) for n, it in enumerate(requests)))


def outcome(answer):
    if error := re.search(rb'"code": ?"(\w+)"', answer):
        return f"{'failed' if b'event: start' in answer else 'refused'}: {error[1].decode()}"
    _, *deltas, done = [json.loads(data) for data in re.findall(rb"data: (.*)", answer)] or [{}, {}]
    reply = "".join(delta["text"] for delta in deltas) if done.get("status") == "completed" else ""
    return "whole" if reply == done.get("reply") and len(reply.split()) == TOKENS_OUT else "broken"


def measure(stack, streams, rate):
    node = stack.node(workers=2, profile=BARE, model={"name": str(1 / rate)}, limits={"running_turns": streams})
    requests = []
    for number in range(streams):
        with Line(node.port, f"user{number}") as line:
            path = f"/api/v1/sessions/{line.post('/api/v1/sessions', {})['id']}/turns"
            requests.append(line.request(path, {"message": message(number), "stream": True}))
    results = asyncio.run(all_at_once(node.port, requests))
    node.stop()
    first_end = min(ended for *_, ended in results)
    slowest = quantiles([ended - began for _, began, ended in results], n=100)[98]
    together, outcomes = sum(began < first_end for _, began, _ in results), Counter(outcome(it[0]) for it in results)
    return streams, rate, together, dict(outcomes), slowest / (TOKENS_OUT / rate)


def main(loads):
    with rig() as stack:
        rows = (measure(stack, *map(int, load.split("x"))) for load in loads)
        table("Streams", ["streams", "tokens/s each", "open at once", "outcomes", "p99 duration ÷ the model's"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["1000x5", "1000x10", "2000x5", "3000x5"])
