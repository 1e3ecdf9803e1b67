"""What idle listeners to sessions' events cost one worker. Each argument is a number of listeners."""

import sys
import time
from contextlib import ExitStack
from statistics import median

import psutil

from benchmarks.rig import BARE, Line, megabytes, milliseconds, rig, table
from benchmarks.text import message

IDLE_SECONDS, SAMPLES = 30, 40


def listen(line):
    """Opens a session and its events, and returns its ID."""
    session_id = line.post("/api/v1/sessions", {})["id"]
    line.get(f"/api/v1/sessions/{session_id}/events")
    line.read_until(b"event: session", [])
    return session_id


def measure(node, listeners):
    worker = psutil.Process(node.workers()[0])
    began = sum(worker.cpu_times()[:2])
    time.sleep(IDLE_SECONDS)
    idle_share = (sum(worker.cpu_times()[:2]) - began) / IDLE_SECONDS
    with Line(node.port) as line, Line(node.port) as tab:
        path, turns, delays = f"/api/v1/sessions/{listen(tab)}", [], []
        for number in range(SAMPLES):
            time.sleep(0.013 * number)  # so that the messages fall all over the polling interval
            turns.append(milliseconds(line.post, f"{path}/turns", {"message": message(number)}))
            delays.append(milliseconds(tab.read_until, b'"status":"completed"', []))
    return listeners, megabytes(worker.pid), 100 * idle_share, median(turns), median(delays), max(delays)


def main(counts):
    with rig() as stack, ExitStack() as lines:
        node, rows, opened = stack.node(workers=1, profile=BARE, limits={"listeners": max(counts) + 100}), [], 0
        for count in counts:
            for number in range(opened, opened := count):
                listen(lines.enter_context(Line(node.port, f"user{number}")))
            rows.append(measure(node, count))
        head = [
            "listeners",
            "worker's MB",
            "its CPU when idle, %",
            "a turn, ms",
            "an event's median delay, ms",
            "longest",
        ]
        table("Listeners", head, rows)


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [0, 1000, 10_000])
