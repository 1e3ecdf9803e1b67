"""Routes for load balancers and monitoring."""

from typing import Literal

from flask import Response
from prometheus_client import CONTENT_TYPE_LATEST

from chatsvc import metrics
from chatsvc.domain.callers import Scope
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.native.schemas import Schema

routes = blueprint("operations", "")
open_routes = blueprint("operations", "", needs_token=False)


class Health(Schema):
    """The worker answers."""

    status: Literal["ok"] = "ok"


class Readiness(Health):
    """The worker can take turns."""

    redis: Literal["ok", "down"]


@open_routes.get("/healthz", responses={200: Health})
def check_health() -> Response:
    """Whether this worker answers. It asks no store."""
    return json_response(Health())


@open_routes.get("/readyz", responses={200: Readiness})
def check_readiness() -> Response:
    """Whether turns can be taken: 503 without the database, and still 200 without Redis."""
    stores = service().stores
    stores.database.ping()
    return json_response(Readiness(redis="ok" if stores.redis.ping() else "down"))


@routes.get("/metrics", responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}})
def get_metrics() -> Response:
    """Prometheus metrics, summed over this node's workers. Needs `reviewer`."""
    caller().require(Scope.REVIEWER, "Reading the metrics")
    return Response(metrics.exposition(), content_type=CONTENT_TYPE_LATEST)
