"""Routes for the webhook deliveries that have not succeeded. They need `admin`."""

from flask import Response

from chatsvc.domain.validation import Name
from chatsvc.domain.webhooks import DeliveryStatus
from chatsvc.web.admin.routes import admin_blueprint
from chatsvc.web.admin.schemas import DeliveryPage, Retried
from chatsvc.web.context import caller, json_response, service
from chatsvc.web.inputs import Ordered, Parameters

routes = admin_blueprint("webhooks")


class DeliveryQuery(Ordered):
    """The query for a page of deliveries."""

    status: DeliveryStatus | None = None


class DeliveryPath(Parameters):
    """A path that names a delivery."""

    delivery_id: Name


@routes.get("/webhooks/deliveries", responses={200: DeliveryPage})
def list_deliveries(query: DeliveryQuery) -> Response:
    """List the events that a receiver has not acknowledged, oldest first."""
    return json_response(DeliveryPage.model_validate(service().archive.deliveries(caller(), query.status, query.page)))


@routes.post("/webhooks/deliveries/retry", responses={200: Retried})
def retry_deliveries() -> Response:
    """Have all of them sent again now."""
    return json_response(Retried(deliveries=service().archive.retry_deliveries(caller(), None)))


@routes.post("/webhooks/deliveries/<delivery_id>/retry", responses={200: Retried})
def retry_delivery(path: DeliveryPath) -> Response:
    """Have one of them sent again now."""
    return json_response(Retried(deliveries=service().archive.retry_deliveries(caller(), path.delivery_id)))
