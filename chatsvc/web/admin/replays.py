"""Routes for the results of `chatsvc replay`, and for saved cases."""

from flask import Response

from chatsvc.domain.paging import PageRequest
from chatsvc.domain.replay import Case, Expectations, Replay, SuiteName
from chatsvc.domain.validation import Name
from chatsvc.web.admin.routes import admin_blueprint
from chatsvc.web.admin.schemas import ReplayItem
from chatsvc.web.context import caller, json_response, service
from chatsvc.web.inputs import Paged, Parameters, TurnPath
from chatsvc.web.native.schema import Schema
from chatsvc.web.native.schemas import Prompt

routes = admin_blueprint("replay")


class ReplayPath(Parameters):
    """A path that names a replay."""

    replay_id: Name


class ResultPath(ReplayPath, TurnPath):
    """A path that names a turn of a replay."""


class SuitePath(Parameters):
    """A path that names a suite."""

    suite: SuiteName


class CasePath(SuitePath, TurnPath):
    """A path that names a case."""


class ReplayList(Schema):
    """The latest replays, newest first."""

    items: list[Replay]


class ReplayItemPage(Schema):
    """A page of results, the largest changes first."""

    items: list[ReplayItem]
    next_cursor: str | None


class Suite(Schema):
    """A named set of cases."""

    name: str
    cases: int


class SuiteList(Schema):
    """All the suites."""

    items: list[Suite]


class CaseList(Schema):
    """All of a suite's cases."""

    items: list[Case]


@routes.get("/replays", responses={200: ReplayList})
def list_replays() -> Response:
    """List replays, with their totals."""
    return json_response(ReplayList(items=service().replays.replays(caller())))


@routes.get("/replays/<replay_id>/results", responses={200: ReplayItemPage})
def list_replay_results(path: ReplayPath, query: Paged) -> Response:
    """Read a replay's turns beside their originals."""
    page = service().replays.results(caller(), path.replay_id, PageRequest(query.limit, query.cursor))
    return json_response(ReplayItemPage(items=list(map(ReplayItem.of, page.items)), next_cursor=page.next_cursor))


@routes.get("/replays/<replay_id>/sessions/<session_id>/turns/<int:number>/prompt", responses={200: Prompt})
def review_replay_prompt(path: ResultPath) -> Response:
    """See exactly what the candidate was sent."""
    return json_response(
        Prompt.from_prompts(*service().replays.prompts(caller(), path.replay_id, path.session_id, path.number))
    )


@routes.delete("/replays/<replay_id>", responses={204: None})
def delete_replay(path: ReplayPath) -> Response:
    """Delete a replay. Needs `admin`."""
    service().replays.delete(caller(), path.replay_id)
    return Response(status=204)


@routes.get("/suites", responses={200: SuiteList})
def list_suites() -> Response:
    """List the suites of saved cases."""
    suites = service().replays.suites(caller())
    return json_response(SuiteList(items=[Suite(name=name, cases=count) for name, count in suites.items()]))


@routes.get("/suites/<suite>/cases", responses={200: CaseList})
def list_cases(path: SuitePath) -> Response:
    """List a suite's cases."""
    return json_response(CaseList(items=service().replays.cases(caller(), path.suite)))


@routes.put("/suites/<suite>/cases/<session_id>/<int:number>", responses={204: None})
def save_case(path: CasePath, body: Expectations) -> Response:
    """Save a turn as a case, or change what is expected of it."""
    service().replays.save_case(caller(), path.suite, path.session_id, path.number, body)
    return Response(status=204)


@routes.delete("/suites/<suite>/cases/<session_id>/<int:number>", responses={204: None})
def delete_case(path: CasePath) -> Response:
    """Take a turn out of a suite."""
    service().replays.save_case(caller(), path.suite, path.session_id, path.number, None)
    return Response(status=204)
