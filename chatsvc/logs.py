"""Structured logs. They hold no message text and no tokens.

The commands write them to standard error. Inside another program, they go wherever that sends its own.
"""

import logging
import os
import select
import stat
import sys
import traceback
from contextlib import suppress
from typing import Any, TextIO, cast

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor, WrappedLogger

from chatsvc import metrics

STALL_SECONDS = 0.2


class _BestEffortStream:
    """Drops and counts the lines that cannot be written, so that a full disk or a stuck reader fails no request."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_stalled = False
        self._is_pipe = False
        with suppress(OSError, ValueError):
            self._is_pipe = not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)

    def write(self, line: str) -> None:
        with suppress(OSError, ValueError):
            if self._is_pipe:
                # Wait once for a reader that has fallen behind, and after that only look whether it has caught up.
                self._is_stalled = not select.select([], [self._stream], [], 0 if self._is_stalled else STALL_SECONDS)[
                    1
                ]
            if not self._is_stalled:
                self._stream.write(line)
                self._stream.flush()
                return
        metrics.lost_log_lines.inc()

    def flush(self) -> None:
        pass


def configure(level: str) -> None:
    """Log one JSON object per line, for chatsvc and its libraries alike, or plain lines on a terminal."""
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        _replace_exception_with_stack,
    ]
    render: Processor = structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    stream = cast(TextIO, _BestEffortStream(sys.stderr))
    structlog.configure(
        processors=[*shared, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
    handler = logging.StreamHandler(stream)
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=render, foreign_pre_chain=shared))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # These warn of routine events, such as a full connection pool, in words that can quote a URL or a row.
    for library in ("urllib3", "psycopg"):
        logging.getLogger(library).setLevel(logging.ERROR)


def _replace_exception_with_stack(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    # An exception's message can quote a row or a prompt, so only its type and stack are kept.
    if info := event.pop("exc_info", None):
        kind, _, stack = info if isinstance(info, tuple) else sys.exc_info()
        event["exception"] = getattr(kind, "__name__", None)
        event["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(stack)]
    return event


class _Logger:
    """Uses structlog if anyone has configured it, and otherwise the standard library's logger with this name."""

    def __init__(self, name: str, configured: object) -> None:
        self._configured = configured
        render = structlog.processors.LogfmtRenderer(key_order=["event"])
        processors: list[Processor] = [structlog.contextvars.merge_contextvars, render]
        self._standard = structlog.wrap_logger(logging.getLogger(name), processors, _UNFILTERED)

    def exception(self, event: str, **fields: object) -> None:
        """The exception's message is taken out here, since a host's structlog would write it."""
        self.error(event, **_replace_exception_with_stack(None, "", {**fields, "exc_info": True}))

    def __getattr__(self, method: str) -> Any:
        return getattr(self._configured if structlog.is_configured() else self._standard, method)


_UNFILTERED = structlog.make_filtering_bound_logger(logging.NOTSET)
log = cast(FilteringBoundLogger, _Logger("chatsvc", structlog.get_logger("chatsvc")))
# Audit lines are always passed on, whatever `log_level` or the level of a host's root logger says.
if not (_standard_audit := logging.getLogger("chatsvc.audit")).level:
    _standard_audit.setLevel(logging.INFO)
audit = cast(FilteringBoundLogger, _Logger("chatsvc.audit", structlog.wrap_logger(None, wrapper_class=_UNFILTERED)))
