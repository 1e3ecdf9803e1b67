"""What turns that wait for an approval, and idle listeners to their sessions, cost one worker."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from benchmarks.rig import Line, cpu_seconds, megabytes, milliseconds, rig, table
from benchmarks.tool_peers import TOOL
from benchmarks.workload import MESSAGES

WAITING, LISTENERS = 10_000, (0, 1000, 10_000)
IDLE_SECONDS, SAMPLES = 15, 30


def leave_waiting(node, number):
    """Returns the ID of a new session whose turn waits."""
    with Line(node.port, f"user{number}") as line:
        turn = line.post("/api/v1/expansions", {"profile": "asking", "message": MESSAGES[number % len(MESSAGES)]})
    assert turn["status"] == "waiting"
    return turn["session_id"]


def listen(line, session_id):
    line.get(f"/api/v1/sessions/{session_id}/events")
    line.read_until(b"event: session", [])


def measure(stack, node):
    processes = node.process, stack.postgresql.process
    began = [*map(cpu_seconds, processes)]
    time.sleep(IDLE_SECONDS)
    idle = [100 * (cpu_seconds(it) - before) / IDLE_SECONDS for it, before in zip(processes, began, strict=True)]
    with Line(node.port) as line, Line(node.port) as tab:
        listen(tab, session_id := line.post("/api/v1/sessions", {})["id"])
        turns, delays = [], []
        for number, message in enumerate(MESSAGES[:SAMPLES]):
            time.sleep(0.013 * number)  # so that the messages fall all over the polling interval
            turns.append(milliseconds(line.post, f"/api/v1/sessions/{session_id}/turns", {"message": message}))
            delays.append(milliseconds(tab.read_until, b'"status":"completed"', []))
    return round(megabytes(node.workers()[0])), *idle, median(turns), round(median(delays)), round(max(delays))


def main():
    with rig() as stack, ExitStack() as lines:
        tools = {"look_up": TOOL | {"url": stack.model.url, "approval": "user"}}
        limits = {"listeners": max(LISTENERS) + 100}
        node = stack.node(workers=1, tools=tools, profiles={"asking": {"tools": list(tools)}}, limits=limits)
        rows, opened = [(0, 0, *measure(stack, node))], 0
        with ThreadPoolExecutor(4) as pool:
            sessions = list(pool.map(lambda number: leave_waiting(node, number), range(WAITING)))
        stack.postgresql.query("VACUUM ANALYZE", stack.base["database_url"])
        for count in LISTENERS:
            for number in range(opened, opened := count):
                listen(lines.enter_context(Line(node.port, f"user{number}")), sessions[number])
            rows.append((WAITING, count, *measure(stack, node)))
        head = ["waiting turns", "listeners", "worker's MB", "its idle CPU, %", "PostgreSQL's", "a turn, ms"]
        table("Idle sessions", [*head, "an event's median delay, ms", "longest"], rows)


if __name__ == "__main__":
    main()
