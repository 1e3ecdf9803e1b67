"""`chatsvc chat`."""

import re
import sys
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import click
from pydantic import TypeAdapter

from chatsvc.app import Service
from chatsvc.cli import listing
from chatsvc.cli.common import (
    app_option,
    load_app,
    model_options,
    model_overrides,
    printable,
    require_profile,
    show_indexing,
    user_name,
)
from chatsvc.domain.callers import Caller, Scope
from chatsvc.domain.errors import ChatError, InvalidRequest
from chatsvc.domain.events import PartDelta, PartSet, Position
from chatsvc.domain.languages import in_language
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.parts import Part, TextKind, TextPart, ToolCall, files_of, open_calls
from chatsvc.domain.requests import ExistingSession, TurnOverrides, TurnRequest
from chatsvc.domain.text import repair_text
from chatsvc.domain.tools import Answers, Approval, CallerResult
from chatsvc.domain.turns import Turn
from chatsvc.domain.validation import JsonObject
from chatsvc.prompts.steps import shortened
from chatsvc.turns.stream import TurnHandle, end_of

SHOWN_CHARS = 500


@click.command()
@click.option("--user", default="me", type=user_name, metavar="USER", show_default=True, help="Whose session it is.")
@click.option("--profile", default="default", show_default=True, help="The profile of a new session.")
@click.option("--session", "session_id", metavar="ID", help="Continue this session.")
@click.option("--reply-schema", type=click.File(encoding="utf-8-sig"), help="A JSON Schema that every reply must meet.")
@app_option
@model_options
def chat(
    user: str,
    profile: str,
    session_id: str | None,
    reply_schema: TextIO | None,
    app: str | None,
    model_url: str | None,
    model: str | None,
) -> None:
    """Hold a conversation in the terminal. It needs no running service.

    Each line is a message. Ctrl-C stops a reply, and Ctrl-D ends the conversation. Replies go to standard output, and
    reasoning and tool calls to standard error. If the session is busy elsewhere, the message is queued. These lines
    are commands:

    \b
    /attach FILE   attach a file to the next message
    /retry         regenerate the last reply
    /versions [N]  list the versions of turn N, or of the last one
    /select N      make version N current again
    """
    application = load_app(app, model_overrides(model_url, model))
    require_profile(application.load_settings(), profile)
    overrides, failed = TurnOverrides(reply_schema=_read_schema(reply_schema) if reply_schema else None), False
    with closing(application.new_service(own_jobs_only=True)) as service:
        service.migrate(show_indexing)
        terminal = _Terminal(
            service, Caller(user, frozenset([Scope.DEVELOPER]), is_local=True), profile, overrides, session_id
        )
        terminal.begin()
        while (line := _read_line("\n> ")) is not None:
            try:
                terminal.take(line)
            except ChatError as error:
                click.secho(f"Error: {printable(error.for_operator)}", fg="red", err=True)
                failed = True
    if terminal.session_id:
        click.secho(f"Carry on with: chatsvc chat --session {terminal.session_id}", dim=True, err=True)
    sys.exit(failed and not sys.stdin.isatty())


@dataclass
class _Terminal:
    service: Service
    caller: Caller
    profile: str
    overrides: TurnOverrides
    session_id: str | None
    attachments: list[str] = field(default_factory=list)

    def begin(self) -> None:
        if not self.session_id:
            if greeting := self.service.settings.profiles[self.profile].greeting:
                click.echo(in_language(greeting, [self.service.settings.language]))
        elif self.service.sessions.get(self.caller, self.session_id).turn_count:
            self._answer_calls(self._last_turn())

    def take(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command == "/attach" and argument:
            self._attach(Path(re.sub("^~(?=/)", lambda _: str(Path.home()), argument.strip().strip("'\""))))
        elif line == "/retry":
            last = self._last_turn()
            self._send(last.message, [file.file_id for file in files_of(last.content)], last.number)
        elif command == "/versions" and (argument.isdecimal() or not argument):
            last = self._last_turn()
            number = int(argument or last.number)
            page = self.service.turns.versions(self.caller, last.session_id, number, PageRequest(1000))
            click.echo("\n".join(map(listing.transcript_entry, page.items)))
        elif command == "/select" and argument.isdecimal():
            self.service.turns.select(self.caller, self._last_turn().session_id, int(argument))
            click.echo(listing.transcript_entry(self._last_turn()))
        elif line:
            self._send(line, self.attachments)

    def _attach(self, path: Path) -> None:
        try:
            with path.open("rb") as stream:
                data = stream.read(self.service.settings.limits.file_bytes + 1)
        except OSError as error:
            raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
        file = self.service.files.upload(self.caller, path.name, data)
        self.attachments.append(file.id)
        _note(f"{file.name} ({file.media_type}) goes with the next message.")
        for warning in file.warnings:
            _note(warning)

    def _send(self, message: str, attachments: list[str], replaces: int | None = None) -> None:
        self.session_id = self.session_id or self.service.sessions.create(self.caller, self.profile).id
        target = ExistingSession(self.session_id)
        request = TurnRequest(
            target, message, replaces=replaces, if_busy="enqueue", attachments=attachments, overrides=self.overrides
        )
        handle = self.service.pipeline.start(self.caller, request)
        if not replaces:
            self.attachments = []
        self._answer_calls(self._show(handle))

    def _answer_calls(self, turn: Turn) -> None:
        """Ask the person at the terminal for each approval or result. If they give none, the turn stays waiting."""
        while turn.status == "waiting":
            own = (call for call in open_calls(turn.content) if call.is_awaiting and call.approver != "agent")
            if not (call := next(own, None)):
                _note("The turn is waiting for an approval by staff.")
                return
            is_approval = call.state == "awaiting_approval"
            _note(f"{'Run' if is_approval else 'Type the result of'} {listing.part(call)}{'? [y/N]' * is_approval}")
            if (answer := _read_line("? ")) is None:
                return
            if is_approval and answer.lower() not in ("y", "yes", "n", "no", ""):
                self.take(answer)  # it is the next message, which leaves the call unanswered
                return
            approval = Approval(call.id, answer.lower() in ("y", "yes"))
            answers = Answers(approvals=[approval]) if is_approval else Answers([CallerResult(call.id, answer)])
            handle = self.service.pipeline.resume(self.caller, turn.session_id, turn.number, answers)
            turn = self._show(handle, end_of(turn.parts))

    def _show(self, handle: TurnHandle, after: Position | None = None) -> Turn:
        writer = _PartWriter()
        try:
            for event in handle.part_events(after, view=None):
                match event:
                    case PartSet(index, part) if not after or index >= after.parts:
                        writer.begin(index, part)
                    case PartDelta(text=text):
                        writer.extend(text)
        except KeyboardInterrupt:
            click.echo(" [stopped]")
            return handle.cancel()
        turn = handle.wait()
        if turn.status != "waiting":
            writer.end_reasoning()
            click.echo(turn.notice or (" [cut off]" if turn.finish_reason == "length" else ""))
        turn.raise_if_failed()
        return turn

    def _last_turn(self) -> Turn:
        if self.session_id:
            for turn in self.service.turns.page(self.caller, self.session_id, PageRequest(1, descending=True)).items:
                return turn
        raise InvalidRequest("There is no turn yet.")


class _PartWriter:
    """Prints parts as they are written, each from a new line."""

    def __init__(self) -> None:
        self._count = 0
        self._open: TextKind | None = None

    def begin(self, index: int, part: Part) -> None:
        if index < self._count:
            return  # a call's state has changed, and its result will say the same
        if self._open:
            click.echo(err=self._open == "reasoning")
        self._count, self._open = index + 1, part.type if isinstance(part, TextPart) else None
        if isinstance(part, TextPart):
            self.extend(part.text)
        else:
            _note(f"{'calls' if isinstance(part, ToolCall) else 'gets'} {shortened(listing.part(part), SHOWN_CHARS)}")

    def extend(self, text: str) -> None:
        is_reasoning = self._open == "reasoning"
        click.secho(printable(text), nl=False, dim=is_reasoning or None, err=is_reasoning)

    def end_reasoning(self) -> None:
        if self._open == "reasoning":
            click.echo(err=True)


def _note(text: str) -> None:
    click.secho(printable(text), fg="cyan", err=True)


def _read_line(prompt: str) -> str | None:
    """The next line, or None at the end of the input."""
    if sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` line editing that knows wide characters)
    with suppress(EOFError, KeyboardInterrupt):
        return repair_text(input(prompt if sys.stdin.isatty() else "")).strip()
    return None


def _read_schema(file: TextIO) -> dict[str, Any]:
    try:
        return TypeAdapter(JsonObject).validate_json(file.read())
    except ValueError:
        raise InvalidRequest("--reply-schema: the file should hold one JSON object, in UTF-8.") from None
