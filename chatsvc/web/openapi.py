"""Describes what flask-openapi cannot: bodies that are JSON or a stream, and the events of a stream."""

import json
from functools import cache
from typing import Any

from flask_openapi import APIBlueprint, OpenAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"
_models: dict[type[BaseModel], None] = {}  # those that a route refers to by name

# Generated TypeScript clients merge all the media types of a response into one type, so a stream beside JSON would
# hide the JSON's fields. These two schemas accept every event, but they reduce to `never` there.
_NOT_FOR_GENERATED_TYPES = [{"properties": {"json": {"const": it, "default": it}}} for it in ("yes", "no")]


def reference(model: type[BaseModel]) -> dict[str, str]:
    """The schema that refers to a response's model, which `add_models` will put into the document."""
    _models[model] = None
    return {"$ref": _REFERENCE.format(model=model.__name__)}


def register(app: OpenAPI, routes: APIBlueprint) -> None:
    """Add a group of routes. Left alone, flask-openapi would forget another group's methods for the same path."""
    earlier = {path: app.paths[path] for path in routes.paths if path in app.paths}
    app.register_api(routes)
    for path, item in earlier.items():
        app.paths[path] = item.model_copy(update={method: it for method, it in routes.paths[path] if it is not None})


def add_models(app: OpenAPI) -> None:
    """Put every model that has a `reference` into the application's document."""
    app.components_schemas.update(json.loads(_schemas_as_json(*_models)))


@cache
def _schemas_as_json(*models: type[BaseModel]) -> str:
    """Generating them takes much of the time that making an application does."""
    _, found = models_json_schema([(model, "serialization") for model in models], ref_template=_REFERENCE)
    return json.dumps(found["$defs"])


def json_or_stream(whole: type[BaseModel], event: type[BaseModel]) -> dict[str, Any]:
    """A response that is JSON or a stream of events, as the request's `stream` field says."""
    return {
        "content": {"application/json": {"schema": reference(whole)}, "text/event-stream": {"schema": _sent(event)}}
    }


def stream_of(event: type[BaseModel]) -> dict[str, Any]:
    """A response that is always a stream. Each event is described both as it is parsed and as it is sent."""
    return {"content": {"text/event-stream": {"schema": {"anyOf": [reference(event), _sent(event)]}}}}


def _sent(event: type[BaseModel]) -> dict[str, Any]:
    reference(event)
    return {
        "description": f"A server-sent event. Once its `data` is parsed as JSON, see `{event.__name__}`.",
        "type": "object",
        "properties": {name: {"type": "string"} for name in ("id", "event", "data")},
        "allOf": _NOT_FOR_GENERATED_TYPES,
    }
