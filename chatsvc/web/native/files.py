"""Routes for a user's files."""

import io
from collections.abc import Sequence
from datetime import datetime

from flask import Response, request, send_file, url_for
from werkzeug.exceptions import RequestEntityTooLarge

from chatsvc.domain import files
from chatsvc.domain.errors import InvalidRequest
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.inputs import Parameters
from chatsvc.web.native.schema import Schema

routes = blueprint("files", "/api/v1/files")
BYTES = {"type": "string", "format": "binary"}
UPLOAD = {"format": "binary"}  # with the type `string`, a generated TypeScript client would refuse a File
DOWNLOAD = {"content": {"*/*": {"schema": BYTES}}}
_FIELDS = {"file": UPLOAD, "charset": {"type": "string", "description": "The encoding of a text, such as `gbk`."}}
FORM = {"content": {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS}}}}
# Room for what a form has besides the file's bytes.
FORM_BYTES, FORM_FIELDS = 2**14, 16


class File(Schema):
    """An uploaded file."""

    id: str
    name: str
    media_type: str
    """What its bytes show it to be. Every kind of text is `text/plain`."""
    size: int
    created_at: datetime
    warnings: Sequence[str]
    """For the user, where its reading is incomplete or a guess."""
    guessed_charset: str | None
    """The encoding that a text was read in, if that is a guess. To correct it, upload it again with a `charset`."""


class FilePath(Parameters):
    """A path that names a file."""

    file_id: str


@routes.post("", responses={201: File}, request_body=FORM)
def upload_file() -> Response:
    """Upload an image or a document, to attach to a message."""
    file = store_upload()
    response = json_response(File.model_validate(file), 201)
    response.location = url_for(".get_file", file_id=file.id)
    return response


@routes.get("/<file_id>", responses={200: File})
def get_file(path: FilePath) -> Response:
    """Read a file's description."""
    return json_response(File.model_validate(service().files.get(caller(), path.file_id)))


@routes.get("/<file_id>/content", responses={200: DOWNLOAD})
def download_file(path: FilePath) -> Response:
    """Download a file, exactly as it was uploaded."""
    return download(*service().files.download(caller(), path.file_id))


@routes.delete("/<file_id>", responses={204: None})
def delete_file(path: FilePath) -> Response:
    """Delete a file that no session uses."""
    service().files.delete(caller(), path.file_id)
    return Response(status=204)


def store_upload() -> files.File:
    """Store the file in the current request's form."""
    request.max_content_length = service().settings.limits.file_bytes + FORM_BYTES
    request.max_form_parts = FORM_FIELDS
    try:
        # Any other kind of form would be parsed whole, however many fields it has.
        uploads = request.files.getlist("file") if request.mimetype == "multipart/form-data" else []
    except RequestEntityTooLarge:
        raise service().files.too_large() from None
    if len(uploads) != 1:
        raise InvalidRequest("file: send exactly one, as the field `file` of a multipart form.")
    [file], charset = uploads, request.form.get("charset", "").strip() or None
    return service().files.upload(caller(), file.filename or "", file.read(), file.mimetype, charset)


def download(file: files.File, data: bytes) -> Response:
    """A response that a browser saves and never runs, whatever the file holds."""
    response = send_file(io.BytesIO(data), file.media_type, True, file.name, conditional=False)
    response.content_type = file.media_type  # with no charset, since the bytes may be in any
    response.headers["Content-Security-Policy"] = "default-src 'none'; sandbox"
    response.headers["Cache-Control"] = "no-store"
    return response
