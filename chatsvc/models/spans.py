"""The span of a request to a model, by OpenTelemetry's conventions for generative AI."""

from contextlib import AbstractContextManager
from urllib.parse import urlsplit

from opentelemetry.trace import Span

from chatsvc import tracing
from chatsvc.settings import ModelSettings


def model_span(operation: str, model: ModelSettings, **request: float | None) -> AbstractContextManager[Span]:
    """`request` has the request's parameters. The provider is named for the API that the server speaks."""
    server = urlsplit(model.base_url or "")
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": ("anthropic" if model.api == "anthropic" else "openai")
        if model.base_url
        else "chatsvc",
        "gen_ai.request.model": model.name,
        **{f"gen_ai.request.{name}": value for name, value in request.items()},
        "server.address": server.hostname,
        "server.port": server.port or {"http": 80, "https": 443}.get(server.scheme),
    }
    return tracing.span(f"{operation} {model.name}", attributes, is_request=bool(model.base_url))
