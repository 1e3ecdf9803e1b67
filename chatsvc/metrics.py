"""Prometheus metrics. Under `serve`, each worker writes to a shared folder and any of them reports the sum."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
    values,
)
from prometheus_client.core import GaugeMetricFamily

FILE_BYTES = 2**18


def _reserve_files() -> None:
    """The library maps sparse files, so on a full disk the first write to a page would kill the worker.

    If the disk is full already, this worker's metrics stay in its memory, and are not reported.
    """
    if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        try:
            for kind in ("counter", "histogram", "gauge_max"):
                if not (path := Path(folder, f"{kind}_{os.getpid()}.db")).exists():
                    path.write_bytes((8).to_bytes(4, sys.byteorder).ljust(FILE_BYTES, b"\0"))  # its header's size
        except OSError:
            path.unlink(missing_ok=True)
            values.ValueClass = values.MutexValue


_reserve_files()
turns = Counter("chatsvc_turns", "Turns that ended, by outcome.", ["profile", "outcome"])
first_token_seconds = Histogram(
    "chatsvc_first_token_seconds",
    "Time from the start of a turn to the first text of its reply.",
    ["profile"],
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
tokens = Counter("chatsvc_tokens", "Tokens used by replies, summaries and titles.", ["model", "kind"])
hot_reads = Counter("chatsvc_hot_reads", "Lookups of a session's hot copy in Redis.", ["result"])
redis_failures = Counter("chatsvc_redis_failures", "Redis calls that failed.")
truncations = Counter("chatsvc_truncations", "Times that a prompt or a reply was cut, by cause.", ["cause"])
summaries = Counter("chatsvc_summaries", "Attempts at a summary, by outcome.", ["outcome"])
jobs = Counter("chatsvc_jobs", "Steps of background jobs, by outcome.", ["kind", "outcome"])
tool_calls = Counter("chatsvc_tool_calls", "Calls that the service ran, by how they ended.", ["tool", "state"])
hook_calls = Counter("chatsvc_hook_calls", "Calls of hooks, by their answer.", ["hook", "outcome"])
webhook_attempts = Counter("chatsvc_webhook_attempts", "Attempts to deliver an event, by outcome.", ["outcome"])
fallbacks = Counter("chatsvc_fallbacks", "Steps that were put to a fallback model.", ["model"])
missed_embeddings = Counter(
    "chatsvc_missed_embeddings", "Recalls by words alone, as the embedding model was slow or down."
)
sessions_to_reindex = Gauge(
    "chatsvc_sessions_to_reindex", "Sessions that this process's migration has yet to index.", multiprocess_mode="max"
)
lost_log_lines = Counter("chatsvc_lost_log_lines", "Log lines that could not be written.")


class Reading(NamedTuple):
    """A gauge whose values are read from the database for each scrape, so that they are the same on every node."""

    name: str
    description: str
    labels: Sequence[str]
    values: Mapping[tuple[str, ...], float]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Makes it a collector."""
        family = GaugeMetricFamily(self.name, self.description, labels=self.labels)
        for labels, value in self.values.items():
            family.add_metric(labels, value)
        yield family


def exposition(readings: Iterable[Reading] = ()) -> bytes:
    """All metrics, in Prometheus's text format."""
    registry = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        multiprocess.MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
    return generate_latest(registry) + b"".join(generate_latest(it) for it in readings)
