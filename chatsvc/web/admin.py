"""Routes over the whole archive. `reviewer` reads; `admin` also imports and erases."""

import io
from datetime import datetime
from typing import Literal

from flask import Response, request
from pydantic import Field

from chatsvc import domain
from chatsvc.archive.archive import ExportFormat
from chatsvc.archive.importing import Report
from chatsvc.archive.stats import Figures
from chatsvc.storage.filters import Filters
from chatsvc.storage.tallies import Grouping
from chatsvc.validation import Name
from chatsvc.web import shapes
from chatsvc.web.context import answer, blueprint, caller, service
from chatsvc.web.inputs import Ordered, Parameters, SessionPath, TurnPath

routes = blueprint("admin", "/api/v1/admin")
routes.before_request(lambda: None if request.method == "OPTIONS" else _require_reviewer())

SHOWN_PROBLEMS = 100
_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_BYTES = {"schema": {"type": "string", "format": "binary"}}


class Search(Filters, Ordered):
    order: Literal["asc", "desc"] = "desc"
    """By `created_at`."""


class StatsQuery(Filters, Parameters):
    by: Grouping = "day"


class ExportQuery(Filters, Parameters):
    format: ExportFormat = "jsonl"


class ImportQuery(Parameters):
    user: Name | None = None
    """Whom lists of `messages` are to belong to."""
    profile: Name = "default"


class UserPath(Parameters):
    user: Name


class ArchivedSession(shapes.Session):
    deleted_at: datetime | None
    """When its user deleted it, if `keep_deleted` has kept it."""


class ArchivedTurn(shapes.Turn):
    user: str


class ArchivedSessionPage(shapes.Shape):
    items: list[ArchivedSession]
    next_cursor: str | None


class ArchivedTurnPage(shapes.Shape):
    items: list[ArchivedTurn]
    next_cursor: str | None


class Stats(shapes.Shape):
    by: Grouping
    total: Figures
    items: list[Figures]


class Erased(shapes.Shape):
    sessions: int
    turns: int
    summaries: int
    search_entries: int
    hot_keys: int


class Imported(shapes.Shape):
    counts: Report
    problems: list[str] = Field(max_length=SHOWN_PROBLEMS)


@routes.get("/sessions", responses={200: ArchivedSessionPage})
def find_sessions(query: Search) -> Response:
    """Find sessions, newest first."""
    return answer(ArchivedSessionPage.of(service().archive.sessions(caller(), query, query.page)))


@routes.get("/turns", responses={200: ArchivedTurnPage})
def find_turns(query: Search) -> Response:
    """Find turns, newest first."""
    return answer(ArchivedTurnPage.of(service().archive.turns(caller(), query, query.page)))


@routes.get("/sessions/<session_id>", responses={200: ArchivedSession})
def review_session(path: SessionPath) -> Response:
    """Read any session."""
    return answer(ArchivedSession.of(service().archive.session(caller(), path.session_id)))


@routes.get("/sessions/<session_id>/turns", responses={200: ArchivedTurnPage})
def review_turns(path: SessionPath, query: Ordered) -> Response:
    """Read a whole transcript, superseded turns included."""
    return answer(ArchivedTurnPage.of(service().archive.transcript(caller(), path.session_id, query.page)))


@routes.get("/sessions/<session_id>/turns/<int:number>/prompt", responses={200: shapes.Prompt})
def review_prompt(path: TurnPath) -> Response:
    """See exactly what the model was sent."""
    return answer(shapes.Prompt.sent(*service().archive.prompts(caller(), path.session_id, path.number)))


@routes.get("/stats", responses={200: Stats})
def get_stats(query: StatsQuery) -> Response:
    """Figures over the selected turns, by day, profile or user."""
    return answer(Stats.of(service().archive.stats(caller(), query, query.by)))


@routes.get("/export", responses={200: {"content": dict.fromkeys(_MEDIA_TYPES.values(), _BYTES)}})
def export_archive(query: ExportQuery) -> Response:
    """Stream whole sessions as JSONL, or turns as CSV."""
    headers = {"Content-Disposition": f'attachment; filename="chatsvc.{query.format}"', "X-Accel-Buffering": "no"}
    lines = service().archive.export(caller(), query, query.format)
    return Response(lines, mimetype=_MEDIA_TYPES[query.format], headers=headers)


@routes.post("/import", responses={200: Imported}, request_body={"content": {"application/octet-stream": _BYTES}})
def import_archive(query: ImportQuery) -> Response:
    """Import JSONL of up to `request_bytes`; `chatsvc archive import` takes any size. Needs `admin`."""
    report, problems = Report(), []
    for outcome in service().archive.import_lines(caller(), io.BytesIO(request.get_data()), query.user, query.profile):
        report.add(outcome)
        if outcome.problem and report.refused <= SHOWN_PROBLEMS:
            problems.append(f"line {outcome.line}: {outcome.problem}")
    return answer(Imported(counts=report, problems=problems))


@routes.delete("/sessions/<session_id>", responses={200: Erased})
def erase_session(path: SessionPath) -> Response:
    """Erase a session. Needs `admin`."""
    return answer(Erased.of(service().archive.erase_session(caller(), path.session_id)))


@routes.delete("/users/<path:user>", responses={200: Erased})
def erase_user(path: UserPath) -> Response:
    """Erase all of a user's sessions. Needs `admin`."""
    return answer(Erased.of(service().archive.erase_user(caller(), path.user)))


def _require_reviewer() -> None:
    caller().require(domain.Scope.REVIEWER, "Reading the archive")
