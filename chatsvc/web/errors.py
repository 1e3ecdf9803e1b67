"""Turns every error into a JSON response of the same shape."""

import errno

from flask import Response, g, request
from pydantic import ValidationError
from werkzeug import exceptions

from chatsvc.domain.errors import (
    ChatError,
    InvalidRequest,
    NotFound,
    RequestTooLarge,
    SessionBusy,
    StorageUnavailable,
    Unauthorized,
)
from chatsvc.domain.text import repair_text
from chatsvc.domain.validation import describe_errors
from chatsvc.logs import log
from chatsvc.web.context import json_response


def handle_validation_error(error: ValidationError) -> Response:
    """The response to a request whose fields are not valid."""
    return _respond(InvalidRequest(describe_errors(error)))


def handle_exception(error: Exception) -> Response:
    """The response to any exception. An unexpected one is logged, and its text is kept from the client."""
    match error:
        case ChatError():
            return _respond(error)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):  # a large body is kept in a temporary file
            log.error("disk_full")
            return _respond(StorageUnavailable("The service's disk is full."))
        case exceptions.NotFound():
            return _respond(NotFound("There is no such route."))
        case exceptions.RequestEntityTooLarge():
            return _respond(RequestTooLarge(f"The request's body is larger than {request.max_content_length} bytes."))
        case exceptions.HTTPException(code=int(status)) if status < 500:
            response = _respond(InvalidRequest(error.description or error.name))
            response.status_code = status
            response.headers.extend(header for header in error.get_headers() if header[0] == "Allow")
            return response
    log.exception("request_crashed")
    return _respond(ChatError("The request met an unexpected error; the service's log has the details."))


def _respond(error: ChatError) -> Response:
    # A library's message can quote its input, which may hold half a surrogate pair.
    fields: dict[str, object] = {"code": error.code, "message": repair_text(error.message), "request_id": g.request_id}
    fields |= {name: value for name in ("session_id", "turn", "cause") if (value := getattr(error, name))}
    status, headers = error.status, {}
    if error.retry_after:
        headers["Retry-After"] = str(error.retry_after)
    if isinstance(error, Unauthorized):
        headers["WWW-Authenticate"] = "Bearer"
    if request.path.startswith("/v1/"):
        status = 400 if status == 422 else status
        fields |= {"type": "invalid_request_error" if status < 500 else "server_error", "param": None}
        if error.session_id and not isinstance(error, SessionBusy):
            # The turn is stored, so stop OpenAI's clients from sending it twice more.
            headers |= {"X-Should-Retry": "false", "X-Session-Id": error.session_id}
    response = json_response({"error": fields}, status)
    response.headers.update(headers)
    return response
