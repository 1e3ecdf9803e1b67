"""Imports a file: exported sessions, lists of messages, or what other products export."""

import json
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import IO, Any, Literal

from pydantic import TypeAdapter, ValidationError

from chatsvc.archive.documents import FileValue, Limits, read_documents
from chatsvc.archive.formats import Conversation, account_of, is_message, read_conversation
from chatsvc.archive.formats.conversation import LeftOut
from chatsvc.archive.records import (
    ARTICLE_FORMAT,
    FORMAT,
    KEY_FORMAT,
    MEMORY_FORMAT,
    READABLE_VERSIONS,
    UPLOAD_FORMAT,
    USAGE_FORMAT,
    VERSION,
    ArticleRecord,
    FileRecord,
    KeyRecord,
    LedgerRecord,
    MemoryRecord,
    SessionRecord,
    UploadRecord,
)
from chatsvc.concurrency import TimeSlice, cooperatively
from chatsvc.domain.errors import InvalidRequest, NotFound
from chatsvc.domain.knowledge import Article
from chatsvc.domain.memories import Memory
from chatsvc.domain.paging import PageRequest
from chatsvc.domain.sessions import SessionDraft
from chatsvc.domain.text import MAX_TITLE_CHARS, digest, repair_text
from chatsvc.domain.transcripts import group_into_turns
from chatsvc.domain.turns import PastTurn
from chatsvc.domain.validation import Name, describe_errors
from chatsvc.logs import audit
from chatsvc.settings import Settings
from chatsvc.storage.archive.backup import iter_rows, restore_row, restore_session
from chatsvc.storage.archive.queries import Filters
from chatsvc.storage.sql.database import Conflict
from chatsvc.storage.stores import Stores
from chatsvc.storage.transcripts import CountedTurn

# The entry of a session's metadata by which a second run recognises a conversation that it has imported.
IMPORT_KEY = "import_digest"
# Single messages that differ in their user or in one of these belong to different conversations.
_CONVERSATION_FIELDS = ("session_id", "conversation_id", "chat_id", "thread_id")
_USER = TypeAdapter[str](Name)


@dataclass(frozen=True)
class Outcome:
    """What became of one conversation in the file. Anything else in an export counts under its own kind."""

    result: Literal[
        "imported",
        "skipped",
        "refused",
        "memories",
        "articles",
        "uploads",
        "api_keys",
        "ledger_entries",
        "already_here",
    ]
    turns: int = 0
    left_out: Mapping[LeftOut, int] = field(default_factory=dict)
    problem: str | None = None  # it begins with the conversation's place in the file


@dataclass
class Report:
    """The totals of an import. The first three count conversations."""

    imported: int = 0
    skipped: int = 0
    refused: int = 0
    turns: int = 0
    memories: int = 0
    articles: int = 0
    uploads: int = 0
    api_keys: int = 0
    ledger_entries: int = 0
    already_here: int = 0  # of those last three kinds
    system_messages_left_out: int = 0  # a session's system text comes from its profile
    messages_on_other_branches_left_out: int = 0
    tool_messages_left_out: int = 0
    attachments_left_out: int = 0
    other_parts_left_out: int = 0  # such as reasoning, and errors that were shown in place of a reply

    def add(self, outcome: Outcome) -> None:
        """Count one conversation's outcome."""
        self.turns += outcome.turns
        for name, count in [(outcome.result, 1), *((f"{kind}_left_out", n) for kind, n in outcome.left_out.items())]:
            setattr(self, name, getattr(self, name) + count)


class Importer:
    """Imports one file. Each conversation is stored whole or not at all, and a bad one does not stop the others."""

    def __init__(self, stores: Stores, settings: Settings, user: str | None, profile: str, *, with_keys: bool) -> None:
        if profile not in settings.profiles:
            raise InvalidRequest(
                f"profile: there is none called '{profile}'; there are: {', '.join(settings.profiles)}."
            )
        self._stores = stores
        self._max_chars = settings.limits.message_chars
        self._user = user
        self._profile = profile
        self._with_keys = with_keys
        self._seen = Counter[str]()
        self._has_one_account = False

    def run(self, file: IO[bytes], limits: Limits | None = None) -> Iterator[Outcome]:
        """Import each conversation, and yield its outcome."""
        with _rewindable(file) as source:
            self._has_one_account = not _has_several_accounts(read_documents(source, limits))
            source.seek(0)
            yield from self._import_all(read_documents(source, limits))

    def _import_all(self, documents: Iterable[FileValue]) -> Iterator[Outcome]:
        for document in _with_messages_joined(documents):
            try:
                if document.problem:
                    raise ValueError(document.problem)
                yield self._import(document.value)
            except ValueError as error:
                problem = describe_errors(error) if isinstance(error, ValidationError) else f"{error}."
                yield Outcome("refused", problem=repair_text(f"{document.place}: {problem}"))

    def _import(self, document: Any) -> Outcome:
        if not _is_own_export(document):
            return self._import_conversation(read_conversation(document))
        if (version := document.get("version")) not in READABLE_VERSIONS:
            raise ValueError(f"its format version is {version!r}, and this program reads up to {VERSION}")
        if document["format"] == MEMORY_FORMAT:
            memory = Memory(**MemoryRecord.model_validate(document).model_dump(exclude={"format", "version"}))
            return Outcome("memories" if self._stores.memories.restore(memory) else "skipped")
        if document["format"] == ARTICLE_FORMAT:
            return self._restore_article(ArticleRecord.model_validate(document))
        if document["format"] == UPLOAD_FORMAT:
            upload = UploadRecord.model_validate(document)
            is_new = not self._stores.files.owner_of(upload.file.id)
            self._restore_file(upload.file, upload.user)
            return Outcome("uploads" if is_new else "already_here")
        if document["format"] == KEY_FORMAT:
            return self._restore_key(KeyRecord.model_validate(document).model_dump(exclude={"format", "version"}))
        if document["format"] == USAGE_FORMAT:
            row = LedgerRecord.model_validate(document).model_dump(exclude={"format", "version"})
            is_new = row["period"] not in self._recorded_periods and restore_row(self._stores.database, "ledger", row)
            return Outcome("ledger_entries" if is_new else "already_here")
        return self._restore(SessionRecord.model_validate(document, context=TimeSlice()))

    @cached_property
    def _recorded_periods(self) -> set[int]:
        """Usage in these quarter hours may have moved to another name since, and must not count twice."""
        return self._stores.ledger.periods()

    def _restore_key(self, row: Mapping[str, Any]) -> Outcome:
        if any(it["digest"] == row["digest"] for it in iter_rows(self._stores.database, "api_keys")):
            return Outcome("already_here")
        if not self._with_keys:
            raise ValueError(f"the API key '{row['name']}' can be restored only by `chatsvc archive import`")
        if not restore_row(self._stores.database, "api_keys", row):
            raise ValueError(f"a different API key is called '{row['name']}' here")
        audit.info("audit", action="restore_key", name=row["name"])
        return Outcome("api_keys")

    def _restore_file(self, file: FileRecord, user: str) -> None:
        try:
            self._stores.files.restore(*file.to_file(user))  # it expires unless a session that uses it is stored
        except Conflict:
            raise ValueError(f"another user has the file {file.id} here") from None

    def _restore(self, record: SessionRecord) -> Outcome:
        for file in cooperatively(record.files):
            self._restore_file(file, record.user)
        if lacking := [it for it in record.used_file_ids if self._stores.files.owner_of(it) != record.user]:
            raise ValueError(f"files: {lacking[0]} is neither in this line nor in an earlier one of its user's")
        if restore_session(self._stores.transcripts, record.to_rows(self._stores.turn_writes.approval_deadline())):
            return Outcome("imported", len(record.turns))
        present = self._stores.sessions.get(record.id)
        if present.is_hidden:
            raise ValueError(f"{record.id} is being imported or erased; try again in a minute")
        if present.created_at != record.created_at:
            raise ValueError(f"a different session has the ID {record.id} here")
        if present.turn_count < len(record.turns):
            raise ValueError(f"{record.id} is here already, with fewer turns; erase it to take the file's instead")
        return Outcome("skipped")

    def _restore_article(self, record: ArticleRecord) -> Outcome:
        article = Article(record.id, record.title, record.text, record.url, record.warnings)
        try:
            present, _ = self._stores.articles.get(record.collection, record.id)
        except NotFound:
            self._stores.articles.put(record.collection, article, record.updated_at)
            return Outcome("articles")
        if present != article:
            raise ValueError(
                f"'{record.collection}' has another {record.id} here; delete it to take the file's instead"
            )
        return Outcome("skipped")

    def _import_conversation(self, conversation: Conversation) -> Outcome:
        user = self._owner(conversation)
        transcript = group_into_turns(cooperatively(conversation.messages), lambda _: None)
        if not (turns := _with_times(transcript.turns, conversation.created_at)):
            if conversation.source_id:  # products export their empty chats too
                return Outcome("skipped", left_out=conversation.left_out)
            raise ValueError("it has no turns")
        if (size := conversation.longest_message) > self._max_chars:
            raise ValueError(f"a message has {size} characters; the limit, limits.message_chars, is {self._max_chars}")
        *_, mark = marks = self._marks(user, conversation, turns)
        filters = (Filters(user=user, metadata=f"{IMPORT_KEY}={it}") for it in marks)
        if any(self._stores.archive.sessions(it, PageRequest(1)).items for it in filters):
            return Outcome("skipped")
        times = [time for time in (conversation.created_at, *(turn.created_at for turn in turns)) if time]
        draft = SessionDraft(
            user,
            self._profile,
            title=repair_text(conversation.title or "").strip()[:MAX_TITLE_CHARS] or None,
            metadata={IMPORT_KEY: mark},
            created_at=conversation.created_at or min(times, default=None),
            last_active_at=max(times, default=None),
        )
        self._stores.transcripts.create(draft, map(CountedTurn, turns))
        unused = Counter[LeftOut](
            {"system_messages": len(transcript.instructions), "tool_messages": len(transcript.results)}
        )
        return Outcome("imported", len(turns), conversation.left_out + unused)

    def _owner(self, conversation: Conversation) -> str:
        """The option `user` stands for one person, so it never gets the conversations of several."""
        account = None if self._has_one_account else conversation.account
        if account and self._user and not conversation.user:
            raise ValueError(
                "the file has the conversations of several users, who would all become one. Leave out the option "
                "`user`, and each is imported under the ID that the file has for them"
            )
        if not (user := conversation.user or self._user or account):
            raise ValueError("a conversation needs a user to belong to; name one with the option `user`")
        try:
            return _USER.validate_python(user)
        except ValidationError:
            raise ValueError("its user's ID should be 1 to 255 characters of text") from None

    def _marks(self, user: str, conversation: Conversation, turns: Sequence[PastTurn]) -> list[str]:
        """The values of IMPORT_KEY that an earlier import may have given this conversation. The last is today's."""
        texts: list[object] = [user, [(turn.message, turn.reply) for turn in turns]]
        identities = [texts]
        if conversation.source_id:
            identities = [[*texts, conversation.source_id]]
        elif conversation.title or turns[0].created_at:  # version 0.1.0 ignored these
            identities.append([*texts, conversation.title, str(turns[0].created_at)])
        # A file may hold the same conversation twice, and both are wanted. So each is marked with its count as well.
        self._seen.update(digests := [digest(json.dumps(identity)) for identity in identities])
        return [f"{it}-{self._seen[it]}" for it in digests]


@contextmanager
def _rewindable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The file, or a copy of it if it is a pipe."""
    if file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


def _is_own_export(document: object) -> bool:
    return isinstance(document, dict) and document.get("format") in (
        FORMAT,
        MEMORY_FORMAT,
        ARTICLE_FORMAT,
        UPLOAD_FORMAT,
        KEY_FORMAT,
        USAGE_FORMAT,
    )


def _has_several_accounts(documents: Iterable[FileValue]) -> bool:
    values = (it.value for it in documents if not (_is_own_export(it.value) or is_message(it.value)))
    accounts = filter(None, map(account_of, values))
    first = next(accounts, None)
    return any(account != first for account in accounts)


def _with_messages_joined(documents: Iterable[FileValue]) -> Iterator[FileValue]:
    """Join single messages into conversations, as a file from LangChain or a dump of a table needs."""
    for _, group in groupby(documents, lambda document: document.array):
        loose, fault = defaultdict[str, list[FileValue]](list), False
        for document in group:
            if is_message(document.value):
                names = [account_of(document.value), *map(document.value.get, _CONVERSATION_FIELDS)]
                loose[json.dumps(names)].append(document)
            else:
                fault = fault or bool(document.problem)
                yield document
        for messages in loose.values():
            values = [message.value for message in messages]
            problem = (
                "its conversation is left out, since what could not be read may be a part of it" if fault else None
            )
            yield FileValue(messages[0].place, {"messages": values, "user": account_of(values[0])}, problem)


def _with_times(turns: Sequence[PastTurn], start: datetime | None) -> list[PastTurn]:
    """A turn that has no time gets that of the one before."""
    latest = start or next((turn.created_at for turn in turns if turn.created_at), None)
    return [replace(turn, created_at=(latest := turn.created_at or latest)) for turn in turns]
