"""Imports JSONL: exported sessions, or lists of messages in OpenAI's format."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationError

from chatsvc.archive.jsonl import numbered_lines, parse_line
from chatsvc.archive.records import FORMAT, READABLE_VERSIONS, VERSION, SessionRecord
from chatsvc.concurrency import TimeSlice, cooperatively
from chatsvc.domain.errors import InvalidRequest
from chatsvc.domain.messages import pair_into_turns, read_messages
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.text import digest
from chatsvc.domain.validation import describe_errors, has_more_values
from chatsvc.settings import Settings
from chatsvc.storage.archive.backup import restore_session
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.storage.transcripts import CountedTurn

# The entry of a session's metadata by which a second run recognises a list of messages that it has imported.
IMPORT_KEY = "import_digest"


@dataclass(frozen=True)
class LineOutcome:
    """What became of one line of the file."""

    line: int
    result: Literal["imported", "skipped", "refused"]
    turns: int = 0
    system_messages: int = 0  # these are left out, since a session's system text comes from its profile
    problem: str | None = None


@dataclass
class Report:
    """The totals of an import. The first three count lines."""

    imported: int = 0
    skipped: int = 0
    refused: int = 0
    turns: int = 0
    system_messages_left_out: int = 0

    def add(self, outcome: LineOutcome) -> None:
        """Count one line's outcome."""
        setattr(self, outcome.result, getattr(self, outcome.result) + 1)
        self.turns += outcome.turns
        self.system_messages_left_out += outcome.system_messages


class Importer:
    """Imports one file. Each line is one transaction, and a bad line does not stop the others."""

    def __init__(self, stores: Stores, settings: Settings, user: str | None, profile: str) -> None:
        if profile not in settings.profiles:
            raise InvalidRequest(
                f"profile: there is none called '{profile}'; there are: {', '.join(settings.profiles)}."
            )
        self._stores = stores
        self._max_chars = settings.limits.message_chars
        self._user = user
        self._profile = profile
        self._seen = Counter[str]()

    def run(self, lines: Iterable[bytes], max_values: int | None = None) -> Iterator[LineOutcome]:
        """Import each line, and yield its outcome. A line with more than `max_values` JSON values is refused."""
        for index, (number, line) in enumerate(numbered_lines(cooperatively(lines))):
            if not index and line in (b"[", b"{"):
                yield LineOutcome(
                    number, "refused", problem="the file is indented JSON; it should have one object a line."
                )
                return
            try:
                if max_values and has_more_values(line, max_values):
                    raise ValueError(f"it has more than {max_values} JSON values; use `chatsvc archive import` for it")
                yield self._import_line(number, parse_line(line))
            except ValueError as error:
                problem = describe_errors(error) if isinstance(error, ValidationError) else f"{error}."
                yield LineOutcome(number, "refused", problem=problem)

    def _import_line(self, line: int, document: Any) -> LineOutcome:
        fields = document if isinstance(document, dict) else {}
        if fields.get("format") == FORMAT:
            if fields.get("version") not in READABLE_VERSIONS:
                raise ValueError(
                    f"its format version is {fields.get('version')!r}, and this program reads up to {VERSION}"
                )
            return self._restore(line, SessionRecord.model_validate(fields, context=TimeSlice()))
        if isinstance(messages := fields.get("messages", fields.get("conversations")), list):
            return self._import_messages(line, messages)
        raise ValueError('it is neither an exported session nor an object with a list of "messages"')

    def _restore(self, line: int, record: SessionRecord) -> LineOutcome:
        for file in cooperatively(record.files):
            try:
                self._stores.files.restore(*file.to_file(record.user))  # it expires if the session is not stored
            except Conflict:
                raise ValueError(f"another user has the file {file.id} here") from None
        if restore_session(self._stores.transcripts, record.to_rows()):
            return LineOutcome(line, "imported", len(record.turns))
        present = self._stores.sessions.get(record.id)
        if present.is_hidden:
            raise ValueError(f"{record.id} is being imported or erased; try again in a minute")
        if present.created_at != record.created_at:
            raise ValueError(f"a different session has the ID {record.id} here")
        if present.turn_count < len(record.turns):
            raise ValueError(f"{record.id} is here already, with fewer turns; erase it to take the file's instead")
        return LineOutcome(line, "skipped")

    def _import_messages(self, line: int, items: list[Any]) -> LineOutcome:
        if not self._user:
            raise ValueError("a list of messages needs a user to belong to; name one with the option `user`")
        messages = read_messages(items)
        if not (past := pair_into_turns([message for message in messages if message.role != "system"])):
            raise ValueError("it has no turns")
        if (size := max(len(message.content) for message in messages)) > self._max_chars:
            raise ValueError(f"a message has {size} characters; the limit is {self._max_chars}")
        # A file may hold the same conversation twice, and both are wanted. So each is marked with its count as well.
        content = digest(json.dumps([self._user, [(turn.message, turn.reply) for turn in past]]))
        self._seen[content] += 1
        mark = f"{content}-{self._seen[content]}"
        if self._stores.archive.sessions(
            Filters(user=self._user, metadata=f"{IMPORT_KEY}={mark}"), PageRequest(1)
        ).items:
            return LineOutcome(line, "skipped")
        self._stores.transcripts.create(
            self._user, self._profile, None, {IMPORT_KEY: mark}, [CountedTurn(it) for it in past]
        )
        return LineOutcome(line, "imported", len(past), len(messages) - 2 * len(past))
