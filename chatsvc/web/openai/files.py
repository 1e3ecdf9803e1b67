"""`/v1/files`: the native API's uploads, for messages that name a `file_id`."""

from flask import Response

from chatsvc.domain.files import File
from chatsvc.web.context import blueprint, caller, json_response, service
from chatsvc.web.native.files import DOWNLOAD, FORM, FilePath, download, store_upload
from chatsvc.web.openai.schemas import Deletion, FileObject

routes = blueprint("OpenAI files", "/v1/files")


@routes.post("", responses={200: FileObject}, request_body=FORM)
def create_file_object() -> Response:
    """Upload an image or a document. Its `purpose` is ignored."""
    return _file_object(store_upload())


@routes.get("/<file_id>", responses={200: FileObject})
def get_file_object(path: FilePath) -> Response:
    """Read a file's description."""
    return _file_object(service().files.get(caller(), path.file_id))


@routes.get("/<file_id>/content", responses={200: DOWNLOAD})
def download_file_object(path: FilePath) -> Response:
    """Download a file, exactly as it was uploaded."""
    return download(*service().files.download(caller(), path.file_id))


@routes.delete("/<file_id>", responses={200: Deletion})
def delete_file_object(path: FilePath) -> Response:
    """Delete a file that no session uses."""
    service().files.delete(caller(), path.file_id)
    return json_response(Deletion(id=path.file_id, object="file"))


def _file_object(file: File) -> Response:
    created = int(file.created_at.timestamp())
    return json_response(
        FileObject(id=file.id, filename=file.name, bytes=file.size, created_at=created, warnings=file.warnings)
    )
