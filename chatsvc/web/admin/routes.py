"""Routes over the whole archive. `reviewer` reads; `admin` also erases."""

from typing import Literal

from flask import Response, request
from flask_openapi import APIBlueprint

from chatsvc.archive.service import ExportFormat
from chatsvc.domain.callers import Scope
from chatsvc.domain.validation import Name
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.archive.statistics import Grouping
from chatsvc.storage.ledger import UsageFilters, UsageGrouping
from chatsvc.web.admin.schemas import (
    ArchivedSession,
    ArchivedSessionPage,
    ArchivedTurnPage,
    Erased,
    Holdings,
    Stats,
    UsageReport,
)
from chatsvc.web.context import blueprint, caller, costly, json_response, service
from chatsvc.web.inputs import Ordered, Parameters, Phrase, SessionPath, TurnPath
from chatsvc.web.native import schemas
from chatsvc.web.native.files import BYTES, DOWNLOAD, download
from chatsvc.web.native.memories import MemoryList, MemoryPath


def admin_blueprint(tag: str) -> APIBlueprint:
    """A group of admin routes. All of them need at least `reviewer`."""
    group = blueprint(tag, "/api/v1/admin")
    group.before_request(lambda: None if request.method == "OPTIONS" else _require_reviewer())
    return group


routes = admin_blueprint("admin")

_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_BYTES = {"schema": BYTES}


class Search(Filters, Ordered):
    """The query for a page of sessions or turns."""

    order: Literal["asc", "desc"] = "desc"
    """By `created_at`."""


class StatsQuery(Filters, Parameters):
    """The query for statistics."""

    by: Grouping = "day"


class UsageQuery(UsageFilters, Parameters):
    """The query for usage and cost."""

    by: UsageGrouping = "day"


class ExportQuery(Filters, Parameters):
    """The query for an export."""

    format: ExportFormat = "jsonl"


class AttachmentPath(SessionPath):
    """A path that names one of a session's files."""

    file_id: str


class UserPath(Parameters):
    """A path or a query that names a user."""

    user: Name


@routes.get("/sessions", responses={200: ArchivedSessionPage})
@costly
def find_sessions(query: Search) -> Response:
    """Find sessions, newest first."""
    return json_response(ArchivedSessionPage.model_validate(service().archive.sessions(caller(), query, query.page)))


@routes.get("/turns", responses={200: ArchivedTurnPage})
@costly
def find_turns(query: Search) -> Response:
    """Find turns, newest first."""
    return json_response(ArchivedTurnPage.model_validate(service().archive.turns(caller(), query, query.page)))


@routes.get("/sessions/<session_id>", responses={200: ArchivedSession})
def review_session(path: SessionPath) -> Response:
    """Read any session."""
    return json_response(ArchivedSession.model_validate(service().archive.session(caller(), path.session_id)))


@routes.get("/sessions/<session_id>/turns", responses={200: ArchivedTurnPage})
def review_turns(path: SessionPath, query: Ordered) -> Response:
    """Read a whole transcript, superseded turns included."""
    return json_response(
        ArchivedTurnPage.model_validate(service().archive.transcript(caller(), path.session_id, query.page))
    )


@routes.get("/sessions/<session_id>/turns/<int:number>/prompt", responses={200: schemas.Prompt})
def review_prompt(path: TurnPath) -> Response:
    """See exactly what the model was sent."""
    return json_response(
        schemas.Prompt.from_prompts(*service().archive.prompts(caller(), path.session_id, path.number))
    )


@routes.get("/sessions/<session_id>/turns/<int:number>/prompt/why", responses={200: schemas.Explanation})
@costly
def explain_any_prompt(path: TurnPath, query: Phrase) -> Response:
    """Find out where the earlier passages with a phrase went."""
    found = service().archive.explain(caller(), path.session_id, path.number, query.phrase)
    return json_response(schemas.Explanation.model_validate(found))


@routes.get("/memories", responses={200: MemoryList})
def review_memories(query: UserPath) -> Response:
    """List a user's saved memories, oldest first."""
    return json_response(MemoryList.model_validate({"items": service().memories.review(caller(), query.user)}))


@routes.delete("/memories/<memory_id>", responses={204: None})
@costly
def delete_any_memory(path: MemoryPath) -> Response:
    """Delete a user's memory, as they could themselves. Needs `agent`."""
    service().memories.delete_as_staff(caller(), path.memory_id)
    return Response(status=204)


@routes.get("/sessions/<session_id>/files/<file_id>/content", responses={200: DOWNLOAD})
def review_file(path: AttachmentPath) -> Response:
    """Download a file that a session uses."""
    return download(*service().archive.file(caller(), path.session_id, path.file_id))


@routes.get("/stats", responses={200: Stats})
@costly
def get_stats(query: StatsQuery) -> Response:
    """Figures over the selected turns, by day, profile or user."""
    return json_response(Stats.model_validate(service().archive.stats(caller(), query, query.by)))


@routes.get("/usage", responses={200: UsageReport})
@costly
def get_usage(query: UsageQuery) -> Response:
    """Tokens and cost by day, user, profile, model or purpose. Deleting sessions does not change them."""
    return json_response(UsageReport.model_validate(service().archive.usage(caller(), query, query.by)))


@routes.get("/export", responses={200: {"content": dict.fromkeys(_MEDIA_TYPES.values(), _BYTES)}})
def export_archive(query: ExportQuery) -> Response:
    """Stream whole sessions as JSONL, or turns as CSV."""
    headers = {"Content-Disposition": f'attachment; filename="chatsvc.{query.format}"', "X-Accel-Buffering": "no"}
    lines = service().archive.export(caller(), query, query.format)
    return Response(lines, mimetype=_MEDIA_TYPES[query.format], headers=headers)


@routes.delete("/sessions/<session_id>", responses={200: Erased})
def erase_session(path: SessionPath) -> Response:
    """Erase a session. Needs `admin`."""
    return json_response(Erased.model_validate(service().archive.erase_session(caller(), path.session_id)))


@routes.delete("/users/<anything:user>", responses={200: Erased})
def erase_user(path: UserPath) -> Response:
    """Erase all of a user's sessions and files. Needs `admin`."""
    return json_response(Erased.model_validate(service().archive.erase_user(caller(), path.user)))


@routes.get("/users", responses={200: Holdings})
def count_user_data(query: UserPath) -> Response:
    """Count what is held under a user's name, even if they have no session."""
    return json_response(Holdings.model_validate(service().archive.holdings(caller(), query.user)))


@routes.delete("/users", responses={200: Erased})
def erase_named_user(query: UserPath) -> Response:
    """Erase all of a user's sessions and files. This form suits any name, even `..`. Needs `admin`."""
    return json_response(Erased.model_validate(service().archive.erase_user(caller(), query.user)))


def _require_reviewer() -> None:
    caller().require(Scope.REVIEWER, "Reading the archive")
