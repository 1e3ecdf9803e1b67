"""Decides what becomes of each tool call: when the model makes it, when a client answers it, and after a crash.

These functions only compute a turn's next parts. A call that they leave `running` is run once those are committed.
"""

import secrets
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from chatsvc.concurrency import cooperatively
from chatsvc.domain.approvals import with_requests_taken_up
from chatsvc.domain.errors import Forbidden, InvalidRequest
from chatsvc.domain.parts import (
    Content,
    ModelState,
    ToolCall,
    before_step,
    calls_of,
    next_step,
    open_calls,
    with_call,
    with_calls_closed,
    with_result,
)
from chatsvc.domain.text import repair_text, require_storable_json
from chatsvc.domain.tools import Answers, Approval, CallerResult
from chatsvc.models.backend import RequestedCall
from chatsvc.tools.catalog import Toolset
from chatsvc.tools.mcp_server import model_name

# Nine letters or digits is the one form of ID that every model server accepts.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9
MAX_ARGUMENT_CHARS = 200_000
_ASKED_ALREADY = "The same call was made earlier and still awaits approval, so this one was dropped. Tell the user so."

AnsweredCall = tuple[CallerResult | Approval, ToolCall]


def with_new_calls(
    content: Content,
    requested: Sequence[RequestedCall],
    state: ModelState,
    tools: Toolset,
    pending: Sequence[ToolCall] = (),
) -> Content:
    """Add a step's calls. One that cannot be run gets its error as a result at once, for the model to read.

    `pending` are the earlier turns' calls that still await approval.
    """
    in_doubt = [(call.name, call.arguments) for call in calls_of(content) if call.state == "unknown"]
    checked = [_check(it, tools, state.step, in_doubt) for it in cooperatively(requested)]
    asked = [(call.name, call.arguments) for call in pending]
    checked = [
        (replace(call, approver=None), _ASKED_ALREADY) if (call.name, call.arguments) in asked else (call, problem)
        for call, problem in checked
    ]
    call_fields = {call.id: it.fields for (call, _), it in zip(checked, requested, strict=True)}
    content = with_model_state(content, replace(state, call_fields=call_fields))
    content += tuple(call for call, _ in checked)
    for call, problem in checked:
        if problem:
            content = with_result(content, call, "failed", problem)
    return content


def with_model_state(content: Content, state: ModelState) -> Content:
    """Add what the server wants back, unless there is nothing, or it is something that cannot be stored."""
    try:
        require_storable_json([state.fields, state.call_fields])
    except ValueError:
        return content
    return (*content, state) if state.fields or state.call_fields else content


def with_answers(content: Content, answers: Answers) -> Content:
    """Apply a client's results and approvals to the calls that await them. See `answered_calls` for the errors."""
    for answer, call in answered_calls(content, answers):
        if not call.is_awaiting:
            continue
        call = replace(call, answer_key=answers.fingerprint, decided_by=answers.staff_member)
        if isinstance(answer, CallerResult):
            content = with_result(content, call, "failed" if answer.is_error else "done", answer.output)
        elif answer.approved:
            content = with_call(content, replace(call, state="running"))
        else:
            reason = f" The reason: {answer.reason}" if answer.reason else ""
            who = "A member of staff" if answers.staff_member else "The user"
            content = with_result(content, call, "denied", f"{who} denied this call, so it was not run.{reason}")
    return content


def answered_calls(content: Content, answers: Answers) -> list[AnsweredCall]:
    """Each answer with its call. Raises InvalidRequest if it has none or is of the wrong kind, or else Forbidden."""
    calls, paired = {call.id: call for call in calls_of(content)}, list[AnsweredCall]()
    given: list[CallerResult | Approval] = [*answers.results, *answers.approvals]
    for answer in given:
        field, other_kind = (
            ("results", "awaiting_approval") if isinstance(answer, CallerResult) else ("approvals", "awaiting_result")
        )
        if not (call := calls.pop(answer.id, None)):
            raise InvalidRequest(f"{field}: this turn has no call '{answer.id[:64]}', or it is answered twice.")
        if call.state == other_kind:
            needed = "an approval" if field == "results" else "a result"
            raise InvalidRequest(f"{field}: the call '{call.id}' needs {needed}.")
        if (call.approver == "agent") != bool(answers.staff_member):
            who = "the user" if answers.staff_member else "staff, through the admin route,"
            raise Forbidden(f"{field}: only {who} can answer the call '{call.id}'.")
        paired.append((answer, call))
    return paired


def after_failure(content: Content, tools: Toolset) -> Content:
    """The parts from which a failed turn carries on. What the model wrote in the step that was cut short is dropped.

    A call whose outcome is not known is run again only if its tool is idempotent. Otherwise the model is told.
    """
    content = with_requests_taken_up(before_step(content, next_step(content)))
    for call in open_calls(content):
        if call.state == "unknown" and (tool := tools.get(call.name)) and tool.idempotent:
            content = with_call(content, replace(call, state="running"))
        elif call.state == "unknown":
            content = with_calls_closed(content, [call])
    return content


def _check(
    requested: RequestedCall, tools: Toolset, step: int, in_doubt: Sequence[tuple[str, dict[str, Any]]]
) -> tuple[ToolCall, str | None]:
    """The call as it is stored, and why it cannot be run, if so. `in_doubt` has the calls that may have run."""
    call_id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
    call = ToolCall(call_id, model_name(requested.name), {}, "running", step)
    try:
        call = replace(call, arguments=_parse_arguments(requested.arguments))
    except ValueError as error:
        return call, f"The call was not run, because its arguments are not a valid JSON object: {error}."
    if not (tool := tools.get(call.name)):
        return call, f"There is no tool called '{call.name}'; there are: {', '.join(tools)}."
    call = replace(call, title=tool.title, is_private=tool.is_private)
    if mismatch := tool.schema.check(call.arguments):
        return call, f"The call was not run, because its arguments do not meet the schema: {mismatch.detail}."
    if not tool.run:
        return replace(call, state="awaiting_result", by_caller=True), None
    if not (tool.idempotent or tool.approver) and (call.name, call.arguments) in in_doubt:
        return call, "The call was not run, because the same call may have taken effect already. Tell the user so."
    return replace(call, state="awaiting_approval", approver=tool.approver) if tool.approver else call, None


def _parse_arguments(text: str) -> dict[str, Any]:
    if len(text) > MAX_ARGUMENT_CHARS:
        raise ValueError(f"they have {len(text)} characters, and the limit is {MAX_ARGUMENT_CHARS}")
    arguments = from_json(repair_text(text), allow_inf_nan=False) if text.strip() else {}
    if not isinstance(arguments, dict | None):
        raise ValueError("they are a value of another type")
    return require_storable_json(arguments or {})
