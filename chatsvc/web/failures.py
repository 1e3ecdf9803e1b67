"""Every failure leaves in one shape."""

from flask import Response, g, request
from pydantic import ValidationError
from werkzeug import exceptions

from chatsvc.errors import ChatError, InvalidRequest, NotFound, RequestTooLarge, SessionBusy, Unauthorized
from chatsvc.logs import log
from chatsvc.text import repaired
from chatsvc.validation import describe
from chatsvc.web.context import answer


def from_validation(error: ValidationError) -> Response:
    return _respond(InvalidRequest(describe(error)))


def from_exception(error: Exception) -> Response:
    match error:
        case ChatError():
            return _respond(error)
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
    return _respond(ChatError("The request met an unexpected error; the service's log has its place."))


def _respond(error: ChatError) -> Response:
    # A library's wording can quote its input, half surrogate pairs and all.
    fields: dict[str, object] = {"code": error.code, "message": repaired(error.message), "request_id": g.request_id}
    fields |= {name: value for name in ("session_id", "turn") if (value := getattr(error, name))}
    status, headers = error.status, {}
    if error.retry_after:
        headers["Retry-After"] = str(error.retry_after)
    if isinstance(error, Unauthorized):
        headers["WWW-Authenticate"] = "Bearer"
    if request.path.startswith("/v1/"):
        status = 400 if status == 422 else status
        fields |= {"type": "invalid_request_error" if status < 500 else "server_error", "param": None}
        if error.session_id and not isinstance(error, SessionBusy):
            # The turn is stored, and OpenAI's clients would send it twice more.
            headers |= {"X-Should-Retry": "false", "X-Session-Id": error.session_id}
    response = answer({"error": fields}, status)
    response.headers.update(headers)
    return response
