"""Structured logs on standard error. They hold no message text and no tokens."""

import logging
import sys
import traceback

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

log = structlog.stdlib.get_logger("chatsvc")
# Written whatever `log_level` says.
audit = structlog.wrap_logger(None, wrapper_class=structlog.make_filtering_bound_logger(logging.NOTSET))


def configure(level: str) -> None:
    """One JSON object per line, for this package and its libraries alike; plain lines on a terminal."""
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        _stack_without_text,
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


def _stack_without_text(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    # An exception's message can quote a row or a prompt, so only its type and place are kept.
    if info := event.pop("exc_info", None):
        kind, _, stack = info if isinstance(info, tuple) else sys.exc_info()
        event["exception"] = getattr(kind, "__name__", None)
        event["stack"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(stack)]
    return event
