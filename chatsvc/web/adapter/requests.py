"""Translates a list of messages into a request for a turn."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from chatsvc.concurrency import cooperatively
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.languages import all_wordings
from chatsvc.domain.parts import calls_of, files_of, open_calls, with_calls_reopened
from chatsvc.domain.requests import Continuation, ExistingSession, NewSession, TurnOverrides, TurnRequest, TurnTarget
from chatsvc.domain.sent_messages import SentMessage, read_messages
from chatsvc.domain.transcripts import Transcript, group_into_turns
from chatsvc.domain.turns import PastTurn
from chatsvc.web.adapter.files import RequestFiles
from chatsvc.web.context import service


def parse_messages(field: str, items: Iterable[object]) -> list[SentMessage]:
    """Read the messages in one of a request's fields. Raises InvalidRequest, naming that field."""
    try:
        return read_messages(cooperatively(items))
    except ValueError as error:
        raise InvalidRequest(f"{field}: {error}.") from None


def parse_transcript(field: str, messages: Sequence[SentMessage], files: RequestFiles) -> Transcript:
    """Group messages into turns, and take in their files. Raises InvalidRequest, naming the field."""
    try:
        return group_into_turns(cooperatively(messages), files.attach)
    except ValueError as error:
        raise InvalidRequest(f"{field}: {error}.") from None


def turn_request(
    field: str,
    messages: Sequence[SentMessage],
    files: RequestFiles,
    target: TurnTarget,
    overrides: TurnOverrides = TurnOverrides(),
    profile: str | None = None,
    *,
    may_continue: bool = False,
) -> TurnRequest:
    """The request that answers these messages. Their system texts follow any instructions in `overrides`.

    With `may_continue`, they may end with a reply, which the model is then to go on with.
    """
    last = next((message for message in reversed(messages) if message.role != "system"), None)
    if last and last.role == "user" and not (last.text.strip() or last.files):
        raise InvalidRequest("message: it is empty.")
    continues = bool(may_continue and last and last.role == "assistant" and last.text.strip() and not last.calls)
    if (last.role == "assistant" and not continues) if last else not isinstance(target, ExistingSession):
        raise InvalidRequest(f"{field}: the last message should be the user's, or a tool's output.")
    transcript = parse_transcript(field, messages, files)
    turns = _without_greeting(transcript.turns, target.profile if isinstance(target, NewSession) else profile)
    *history, new = turns or [PastTurn("", "")]
    if unanswered := open_calls(with_calls_reopened(new.content)):
        raise InvalidRequest(f"{field}: there is no output for the call {unanswered[0].id[:64]!r}.")
    instructions = "\n\n".join(filter(None, [overrides.instructions, *transcript.instructions]))
    return TurnRequest(
        target,
        new.message,
        history=history,
        attachments=[file.file_id for file in files_of(new.content)],
        overrides=replace(overrides, instructions=instructions or None),
        profile=profile,
        continues_turn=not last or last.role != "user",
        continues=Continuation(sent=new) if continues else None,
        steps=tuple(part for part in new.content if part.step) if calls_of(new.content) else (),
        results=transcript.results,
    )


def _without_greeting(turns: Sequence[PastTurn], profile_name: str | None) -> Sequence[PastTurn]:
    """A frontend shows the profile's greeting as a first reply. The model has it in its system text already."""
    profile = service().profiles.get(profile_name or "")
    greetings = all_wordings(profile.settings.greeting) if profile and profile.settings.greeting else []
    is_greeted = len(turns) > 1 and not turns[0].message and turns[0].reply.strip() in map(str.strip, greetings)
    return turns[1:] if is_greeted else turns
