"""The route that imports a file into the archive. It needs `admin`."""

import io
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain

from flask import Response, request
from werkzeug.exceptions import RequestEntityTooLarge

from chatsvc.archive.documents import Limits
from chatsvc.archive.importing import Outcome, Report
from chatsvc.domain.errors import RequestTooLarge, StorageUnavailable
from chatsvc.domain.validation import Name
from chatsvc.web import openapi, sse
from chatsvc.web.admin.routes import admin_blueprint
from chatsvc.web.admin.schemas import SHOWN_PROBLEMS, Imported, ImportEvent, ImportProgress
from chatsvc.web.context import caller, json_response, service
from chatsvc.web.inputs import Parameters
from chatsvc.web.native.files import BYTES

routes = admin_blueprint("import")

MAX_CONVERSATION_VALUES = 300_000
PROGRESS_SECONDS = 0.25


class ImportQuery(Parameters):
    """The options of an import."""

    user: Name | None = None
    """The owner of the conversations that name none."""
    profile: Name = "default"
    stream: bool = False
    """Answer with events that show the progress. The import then stops if the client leaves."""


@routes.post(
    "/import",
    responses={200: openapi.json_or_stream(Imported, ImportEvent)},
    request_body={"content": {"application/octet-stream": {"schema": BYTES}}},
)
def import_archive(query: ImportQuery) -> Response:
    """Import a file of up to `request_bytes`; `chatsvc archive import` takes any size. Needs `admin`."""
    try:
        file = io.BytesIO(request.get_data())
    except RequestEntityTooLarge:
        limit = request.max_content_length
        raise RequestTooLarge(
            f"The body is larger than {limit} bytes. Most of a zip is pictures, so unpack it and upload only its "
            "conversations.json. Or use `chatsvc archive import`, which takes any size."
        ) from None
    limits = Limits(service().settings.limits.request_bytes, MAX_CONVERSATION_VALUES)
    outcomes = service().archive.import_file(caller(), file, query.user, query.profile, limits)
    progress = _progress(outcomes, file, service().limiter.slot(caller().user))
    first = next(progress)  # this takes the slot, while a refusal can still be the response
    if query.stream:
        return sse.stream(_events(chain([first], progress)))
    *_, (_, last) = progress
    return json_response(Imported(counts=last.counts, problems=last.problems))


def _progress(
    outcomes: Iterator[Outcome], file: io.BytesIO, slot: AbstractContextManager[None]
) -> Iterator[tuple[str, ImportProgress]]:
    """Run the import, and yield its state under an event's name: at the start, now and then, and at the end."""
    report, problems, size = Report(), list[str](), len(file.getbuffer())
    with slot:
        yield "progress", ImportProgress(counts=report, problems=[], share=0)
        reported_at = time.monotonic()
        for outcome in outcomes:
            report.add(outcome)
            if outcome.problem and report.refused <= SHOWN_PROBLEMS:
                problems.append(outcome.problem)
            if time.monotonic() - reported_at > PROGRESS_SECONDS:
                yield "progress", ImportProgress(counts=report, problems=problems, share=file.tell() / max(size, 1))
                reported_at = time.monotonic()
    yield "done", ImportProgress(counts=report, problems=problems, share=1)


def _events(progress: Iterator[tuple[str, ImportProgress]]) -> Iterator[str]:
    with suppress(StorageUnavailable):
        for name, state in progress:
            yield sse.event(state.model_dump(mode="json"), name)
