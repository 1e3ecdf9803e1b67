"""Reads JSONL into the archive: exported sessions, or lists of messages as OpenAI's files have them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ValidationError

from chatsvc.archive.records import FORMAT, VERSION, SessionRecord
from chatsvc.cooperation import cooperatively
from chatsvc.domain import digest
from chatsvc.errors import InvalidRequest
from chatsvc.jsonl import numbered_lines, parse_line
from chatsvc.prompts.roles import read_messages, whole_turns
from chatsvc.settings import Settings
from chatsvc.storage.backup import restore_session
from chatsvc.storage.filters import Filters
from chatsvc.storage.paging import PageRequest
from chatsvc.storage.stores import Stores
from chatsvc.storage.transcripts import CountedTurn
from chatsvc.validation import describe

# The metadata entry by which a second run recognises a list of messages.
MARK = "import_digest"


@dataclass(frozen=True)
class Outcome:
    line: int
    result: Literal["imported", "skipped", "refused"]
    turns: int = 0
    system_messages: int = 0  # left out: a session's system text comes from its profile
    problem: str | None = None


@dataclass
class Report:
    imported: int = 0
    skipped: int = 0
    refused: int = 0
    turns: int = 0
    system_messages_left_out: int = 0

    def add(self, outcome: Outcome) -> None:
        setattr(self, outcome.result, getattr(self, outcome.result) + 1)
        self.turns += outcome.turns
        self.system_messages_left_out += outcome.system_messages


class Importer:
    """Each line is one transaction. A bad line is reported, and the rest go on."""

    def __init__(self, stores: Stores, settings: Settings, user: str | None, profile: str) -> None:
        if profile not in settings.profiles:
            raise InvalidRequest(
                f"profile: there is none called '{profile}'; there are: {', '.join(settings.profiles)}."
            )
        self._stores = stores
        self._longest = settings.limits.message_chars
        self._user = user
        self._profile = profile
        self._seen = Counter[str]()

    def run(self, lines: Iterable[bytes]) -> Iterator[Outcome]:
        for index, (number, line) in enumerate(cooperatively(numbered_lines(lines))):
            if not index and line in (b"[", b"{"):
                yield Outcome(number, "refused", problem="the file is indented JSON; it should have one object a line.")
                return
            try:
                yield self._one(number, parse_line(line))
            except ValueError as error:
                problem = describe(error) if isinstance(error, ValidationError) else f"{error}."
                yield Outcome(number, "refused", problem=problem)

    def _one(self, line: int, document: Any) -> Outcome:
        fields = document if isinstance(document, dict) else {}
        if fields.get("format") == FORMAT:
            if fields.get("version") != VERSION:
                raise ValueError(f"its format version is {fields.get('version')!r}, and this program reads {VERSION}")
            return self._restore(line, SessionRecord.model_validate(fields))
        if isinstance(messages := fields.get("messages", fields.get("conversations")), list):
            return self._adopt(line, messages)
        raise ValueError('it is neither an exported session nor an object with a list of "messages"')

    def _restore(self, line: int, record: SessionRecord) -> Outcome:
        if restore_session(self._stores.database, record.rows()):
            return Outcome(line, "imported", len(record.turns))
        present = self._stores.sessions.any(record.id)
        if present.created_at != record.created_at:
            raise ValueError(f"a different session has the ID {record.id} here")
        if present.turn_count < len(record.turns):
            raise ValueError(f"{record.id} is here already, with fewer turns; erase it to take the file's instead")
        return Outcome(line, "skipped")

    def _adopt(self, line: int, items: list[Any]) -> Outcome:
        if not self._user:
            raise ValueError("a list of messages needs a user to belong to; name one with the option `user`")
        messages = read_messages(items)
        if not (past := whole_turns([message for message in messages if message.role != "system"])):
            raise ValueError("it has no turns")
        if (size := max(len(message.content) for message in messages)) > self._longest:
            raise ValueError(f"a message has {size} characters; the limit is {self._longest}")
        # Equal conversations in one file are all wanted, so each is marked with its place among them.
        content = digest(json.dumps([self._user, [(turn.message, turn.reply) for turn in past]]))
        self._seen[content] += 1
        mark = f"{content}-{self._seen[content]}"
        if self._stores.finder.sessions(Filters(user=self._user, metadata=f"{MARK}={mark}"), PageRequest(1)).items:
            return Outcome(line, "skipped")
        self._stores.transcripts.create(self._user, self._profile, None, {MARK: mark}, [CountedTurn(it) for it in past])
        return Outcome(line, "imported", len(past), len(messages) - 2 * len(past))
