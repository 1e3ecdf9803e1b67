"""Routes for load balancers and monitoring."""

import operator
from typing import Literal

from flask import Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field

from chatsvc import metrics
from chatsvc.archive.gauges import read_gauges
from chatsvc.domain.callers import Scope
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.native.schema import Schema

routes = blueprint("operations", "")
open_routes = blueprint("operations", "", needs_token=False)


class Health(Schema):
    """The worker answers."""

    status: Literal["ok"] = "ok"


class Readiness(Schema):
    """The worker can store turns. It is `degraded` while a model fails, since the archive still works then."""

    status: Literal["ok", "degraded"]
    redis: Literal["ok", "down"]
    failing_models: list[str] = Field([], exclude_if=operator.not_)
    """The models whose last request from this worker failed."""


@open_routes.get("/healthz", responses={200: Health})
def check_health() -> Response:
    """Whether this worker answers. It asks no store."""
    return json_response(Health())


@open_routes.get("/readyz", responses={200: Readiness})
def check_readiness() -> Response:
    """Whether turns can be stored: 503 unless the database takes writes, and still 200 without Redis."""
    stores = service().stores
    stores.readiness.run()
    failing = [key for key, model in service().models.items() if model.health.is_failing]
    redis: Literal["ok", "down"] = "ok" if stores.redis.ping() else "down"
    return json_response(Readiness(status="degraded" if failing else "ok", redis=redis, failing_models=failing))


@routes.get("/metrics", responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}})
def get_metrics() -> Response:
    """Prometheus metrics, summed over this node's workers. Needs `metrics` or `reviewer`."""
    if not caller().has_scope(Scope.REVIEWER):
        caller().require(Scope.METRICS, "Reading the metrics")
    return Response(
        metrics.exposition(read_gauges(service().stores, service().inbox)), content_type=CONTENT_TYPE_LATEST
    )
