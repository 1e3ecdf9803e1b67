"""Structured logs on standard error. They hold no message text and no tokens."""

import logging
import sys
import traceback

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

log = structlog.stdlib.get_logger("chatsvc")
# Audit lines are always written, whatever `log_level` says.
audit = structlog.wrap_logger(None, wrapper_class=structlog.make_filtering_bound_logger(logging.NOTSET))


def configure(level: str) -> None:
    """Log one JSON object per line, for chatsvc and its libraries alike, or plain lines on a terminal."""
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        _replace_exception_with_stack,
    ]
    render: Processor = structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[*shared, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler()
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
