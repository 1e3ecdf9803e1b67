"""OpenTelemetry spans, and the `traceparent` header. Until someone sets a tracer provider, no span is made.

Spans hold names, numbers and IDs, and never a conversation's text.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from chatsvc.domain.errors import ChatError
from chatsvc.domain.turns import Usage

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_tracer = trace.get_tracer("chatsvc")
_propagator = TraceContextTextMapPropagator()


@contextmanager
def span(name: str, attributes: Mapping[str, str | float | None], *, is_request: bool = False) -> Iterator[Span]:
    """Make the block a span. Of an exception, only the kind is recorded, since its message could quote a user."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        yield trace.INVALID_SPAN
        return
    with _tracer.start_as_current_span(
        name,
        kind=SpanKind.CLIENT if is_request else SpanKind.INTERNAL,
        attributes={key: value for key, value in attributes.items() if value is not None},
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield current
        except Exception as error:
            note_error(current, error.code if isinstance(error, ChatError) else type(error).__name__)
            raise


def note_error(current: Span, kind: str) -> None:
    """Mark a span as failed."""
    current.set_attribute("error.type", kind)
    current.set_status(StatusCode.ERROR)


def note_usage(current: Span, usage: Usage) -> None:
    """Add token counts to a span."""
    if current.is_recording():
        current.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
        current.set_attribute("gen_ai.usage.output_tokens", usage.reply_tokens)
        current.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
        current.set_attribute("gen_ai.usage.cache_creation.input_tokens", usage.cache_write_tokens)
        current.set_attribute("gen_ai.usage.reasoning.output_tokens", usage.reasoning_tokens)


@contextmanager
def continuing(headers: Mapping[str, str]) -> Iterator[None]:
    """Within the block, spans belong to the trace that these headers name, unless a span is open already."""
    if trace.get_current_span().get_span_context().is_valid:
        yield
        return
    token = context.attach(_propagator.extract(headers))
    try:
        yield
    finally:
        context.detach(token)


def outgoing_headers() -> dict[str, str]:
    """The headers that pass the current trace on to another server. There are none outside a trace."""
    headers: dict[str, str] = {}
    _propagator.inject(headers)
    return headers


def is_export_wanted() -> bool:
    """Whether OpenTelemetry's variables name a collector."""
    return any(map(os.environ.get, _ENDPOINT_VARIABLES))


def can_export() -> bool:
    """Whether the `tracing` extra is installed."""
    with suppress(ModuleNotFoundError):
        return bool(find_spec("opentelemetry.sdk") and find_spec("opentelemetry.exporter.otlp.proto.http"))
    return False


def start_export() -> None:
    """Send spans over OTLP, as OpenTelemetry's variables say, unless the program has set a provider of its own."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        name = os.environ.get("OTEL_SERVICE_NAME") or "chatsvc"
        provider = TracerProvider(resource=Resource.create({"service.name": name}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
