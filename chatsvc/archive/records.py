"""The format of a line of the JSONL export: a whole session, a memory, an article, an upload, a key or some usage.

The format is public and versioned, so its fields are listed here and not derived from the tables.
"""

import re
from base64 import b64decode, b64encode
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from chatsvc.concurrency import TimeSlice, cooperatively
from chatsvc.domain.approvals import STAFF, with_deadlines, with_requests_deferred
from chatsvc.domain.files import FILE_ID, MEDIA_TYPES, Caveats, File, FileContent
from chatsvc.domain.knowledge import ArticleId, CollectionName
from chatsvc.domain.lifecycle import Forgotten, TurnStatus
from chatsvc.domain.memories import MAX_MEMORY_CHARS, MEMORY_ID
from chatsvc.domain.parts import (
    Content,
    ToolResult,
    calls_of,
    dump_content,
    files_of,
    is_by_service,
    load_content,
    open_calls,
)
from chatsvc.domain.replay import Expectations, SuiteName
from chatsvc.domain.requests import OPTIONS, TurnOptions
from chatsvc.domain.sessions import SESSION_ID, FollowUp, Handler, Origin
from chatsvc.domain.spending import Purpose
from chatsvc.domain.text import require_storable_json
from chatsvc.domain.turns import MAX_TURN_NUMBER, FinishReason, Omitted, Rating, Step
from chatsvc.domain.validation import Instant, JsonObject, Language, Metadata, Name, SourceUrl, Text, Title
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.manifest import PromptManifest, dump_manifests, load_manifests
from chatsvc.storage.archive.backup import SessionRows
from chatsvc.storage.bulk import Row
from chatsvc.storage.turns.rows import (
    OMITTED,
    RESPONSE_FIELDS,
    STEPS,
    WORKER_LOST,
    dump_omitted,
    dump_options,
    dump_response_fields,
    recognition_columns,
    request_columns,
)

FORMAT, MEMORY_FORMAT, ARTICLE_FORMAT = "chatsvc", "chatsvc.memory", "chatsvc.article"
UPLOAD_FORMAT, KEY_FORMAT, USAGE_FORMAT = "chatsvc.upload", "chatsvc.key", "chatsvc.usage"
VERSION = 4
# Version 1 has only the fields that have no default, and each later one has added some that do.
READABLE_VERSIONS = (1, 2, 3, 4)

Count = Annotated[int, Field(ge=0, le=MAX_TURN_NUMBER)]
Total = Annotated[int, Field(ge=0, lt=2**63)]
Number = Annotated[int, Field(ge=1, le=MAX_TURN_NUMBER)]


class Record(BaseModel):
    """A part of the export whose fields are named like the columns of its table."""

    # Unknown fields are refused, because ignoring them would lose data without a word.
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _let_others_run(cls, values: Any, info: ValidationInfo) -> Any:
        if isinstance(info.context, TimeSlice):
            info.context.pause_if_due()
        return values

    @classmethod
    def from_row(cls, row: Row, **changed: object) -> Self:
        """Build the record from a row, without validation. `changed` replaces or adds values."""
        values = {**row, **changed}
        return cast(Self, cls.model_construct(**{name: values[name] for name in cls.model_fields}))


class UsageRecord(Record):
    """The fields of anything that a model wrote."""

    model: Text | None
    prompt_tokens: Count
    reply_tokens: Count
    cached_tokens: Count
    created_at: Instant


class SummaryRecord(UsageRecord):
    """A row of `summaries`."""

    through: Number
    text: Text


class NoteRecord(Record):
    """A row of `notes`."""

    number: Number
    author: Name
    text: Text
    created_at: Instant


class CaseRecord(Record):
    """A row of `cases`."""

    number: Number
    suite: SuiteName
    expectations: Expectations


class MemoryRecord(Record):
    """A saved memory. It follows the session that it names, if it names one."""

    format: Literal["chatsvc.memory"]
    version: Literal[3, 4]
    id: str = Field(pattern=f"^{MEMORY_ID}$")
    user: Name
    text: Annotated[Text, Field(min_length=1, max_length=MAX_MEMORY_CHARS)]
    created_at: Instant
    updated_at: Instant
    session_id: str | None = Field(pattern=f"^{SESSION_ID.pattern}$")
    turn: Number | None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.session_id) != bool(self.turn):
            raise ValueError("it should have both session_id and turn, or neither")
        return self


class ArticleRecord(Record):
    """A document of a knowledge collection."""

    format: Literal["chatsvc.article"]
    version: Literal[4]
    collection: CollectionName
    id: ArticleId
    title: Title
    url: SourceUrl | None
    warnings: tuple[Text, ...]
    updated_at: Instant
    text: Text


class FileRecord(Record):
    """A file that the session uses. `original` is its bytes in base64, and `for_model` is as in `FileContent`."""

    id: str = Field(pattern=f"^{FILE_ID}$")
    name: Annotated[Name, Field(pattern=r"^[^\r\n]*$")]
    media_type: Name
    width: Number | None
    height: Number | None
    created_at: Instant
    original: str
    for_model: Text
    caveats: Caveats = Caveats()
    scans: dict[Number, Annotated[Text, Field(pattern="^data:image/")]] = {}

    @classmethod
    def from_file(cls, file: File, content: FileContent) -> Self:
        """The record for a stored file."""
        return cls.from_row(vars(file) | vars(content), original=b64encode(content.original).decode())

    def to_file(self, user: str) -> tuple[File, FileContent]:
        """The file to restore. Raises ValueError if its fields do not agree."""
        if self.media_type not in MEDIA_TYPES or self.scans.keys() != {it.page for it in self.caveats.scans}:
            raise ValueError(f"{self.id}: its media_type is not known, or its scans are not those of its caveats")
        is_image = self.media_type.startswith("image/")
        # Any other URL would be fetched by the model's server.
        if is_image != bool(self.width and self.height) or (is_image and not self.for_model.startswith("data:image/")):
            raise ValueError(f"{self.id}: an image, and only an image, has a size and a data URL")
        try:
            original = b64decode(self.original, validate=True)
        except ValueError:
            raise ValueError(f"{self.id}: its original is not base64") from None
        file = File(self.id, user, self.name, self.media_type, len(original), self.created_at, self.width, self.height)
        return replace(file, caveats=self.caveats), FileContent(original, self.for_model, self.scans)


class UploadRecord(Record):
    """A file that no message has used yet."""

    format: Literal["chatsvc.upload"]
    version: Literal[4]
    user: Name
    file: FileRecord


class KeyRecord(Record):
    """A row of `api_keys`. The key itself cannot be worked out from its digest."""

    format: Literal["chatsvc.key"]
    version: Literal[4]
    name: Name
    digest: Name
    scopes: Text
    user_header: Name | None
    created_at: Instant
    revoked_at: Instant | None


class LedgerRecord(Record):
    """A row of `ledger`."""

    format: Literal["chatsvc.usage"]
    version: Literal[4]
    user_id: Annotated[Text, Field(max_length=255)]
    period: Count
    profile: Name
    model: Annotated[Text, Field(max_length=1000)]
    purpose: Purpose
    prompt_tokens: Total
    reply_tokens: Total
    cached_tokens: Total
    cache_write_tokens: Total
    reasoning_tokens: Total
    unpriced_tokens: Total
    cost: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TurnRecord(UsageRecord):
    """A row of `turns`. `recipes` has the manifest of each of its prompts."""

    number: Number
    message: Text
    reply: Text
    profile: Name
    status: TurnStatus
    finish_reason: FinishReason | None
    error_code: Name | None
    error_message: Text | None
    imported: bool
    opening: bool
    replaces: Number | None
    superseded_by: Number | None
    rating: Rating | None
    comment: Text | None
    first_token_ms: Count | None
    finished_at: Instant | None
    tokens: Count | None
    counted_by: Text | None
    idempotency_key: Name | None
    request_digest: Name | None
    message_id: Name | None
    recipes: list[PromptManifest] = Field(fail_fast=True)
    parts: Content | None = None  # null if the reply is all there is
    steps: tuple[Step, ...] | None = None
    options: TurnOptions | None = None
    reasoning_tokens: Count = 0
    withdrawn: bool = False
    cancel_requested: bool = False
    parent: Count | None = None
    history_digest: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    echoes: dict[Number, JsonObject] | None = None
    handed_over: bool = False
    cache_write_tokens: Count = 0
    omitted: Omitted | None = None
    message_stays: bool = False
    forgotten: Forgotten | None = None
    profile_version: Name | None = None

    @classmethod
    def from_turn_row(cls, row: Row) -> Self:
        """The record for a row of `turns`."""
        return cls.from_row(
            row,
            recipes=load_manifests(row["recipes"] or "[]"),
            parts=row["parts"] and load_content(row["parts"], ""),
            steps=row["steps"] and STEPS.validate_json(row["steps"]),
            options=row["options"] and OPTIONS.validate_json(row["options"]),
            echoes=row["echoes"] and RESPONSE_FIELDS.validate_json(row["echoes"]),
            omitted=row["omitted"] and OMITTED.validate_json(row["omitted"]),
        )

    def to_row(self, approval_deadline: datetime) -> Row:
        """The row to restore. A turn that was running or queued at the export is restored as interrupted."""
        values, content = dict(self), self.parts or ()
        if self.status in ("running", "queued"):  # an import must not set a model or a tool to work
            values |= {"status": "failed", "error_code": WORKER_LOST.code, "error_message": WORKER_LOST.message}
            values["finished_at"] = self.created_at
            content = with_deadlines("failed", with_requests_deferred(content, STAFF), approval_deadline)
        return values | {
            "recipes": dump_manifests(self.recipes),
            "parts": dump_content(content),
            "steps": None if self.steps is None else STEPS.dump_json(self.steps).decode(),
            "options": dump_options(self.options),
            "echoes": dump_response_fields(self.echoes),
            "omitted": dump_omitted(self.omitted),
            **request_columns(values["status"], content),
            "by_service": is_by_service(content),
            "used_tools": bool(calls_of(content)),
            **recognition_columns(self.message, self.reply, content),
        }

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if any(number and number >= self.number for number in (self.replaces, self.parent)):
            raise ValueError("replaces and parent should be earlier turns")
        content = self.parts or ()
        for part in cooperatively(content):
            for value in vars(part).values():
                require_storable_json(value)
        calls = {(call.id, call.step) for call in calls_of(content)}
        steps, attached = [part.step for part in content], [file.file_id for file in files_of(content)]
        if (
            steps != sorted(steps)
            or len(set(attached)) < len(attached)
            or any((part.id, part.step) not in calls for part in content if isinstance(part, ToolResult))
            or any(open_calls(content[: manifest.parts]) for manifest in self.recipes)
            or (self.status == "waiting" and not any(call.is_awaiting for call in open_calls(content)))
        ):
            raise ValueError("its parts do not agree with each other, its status or its prompts")
        return self


class SessionRecord(Record):
    """A session with everything that belongs to it. `frames` has the formats of its prompts, by digest.

    `files` leaves out those that an earlier line has.
    """

    format: Literal["chatsvc"]
    version: Literal[1, 2, 3, 4]
    id: str = Field(pattern=f"^{SESSION_ID.pattern}$")
    user: Name
    profile: Name
    title: Text | None
    metadata: Metadata
    created_at: Instant
    last_active_at: Instant
    closed_at: Instant | None
    deleted_at: Instant | None
    window_start: Number
    turns: list[TurnRecord] = Field(fail_fast=True)
    summaries: list[SummaryRecord] = Field(fail_fast=True)
    frames: dict[Name, PromptFormat]
    files: list[FileRecord] = Field([], fail_fast=True)
    origin: Origin | None = None
    client_id: Name | None = None
    rewrites: Count = 0
    handler: Handler = "bot"
    assignee: Name | None = None
    handover_reason: Text | None = None
    handed_over_at: Instant | None = None
    backend_metadata: Metadata | None = None
    title_by_model: bool = False
    follow_up: FollowUp | None = None
    waiting_since: Instant | None = None
    answer_by: Instant | None = None
    contact: Text | None = None
    language: Language | None = None
    notes: list[NoteRecord] = Field([], fail_fast=True)
    cases: list[CaseRecord] = Field([], fail_fast=True)

    @property
    def used_file_ids(self) -> list[str]:
        """The files that its turns have attached, each once."""
        return list(dict.fromkeys(file.file_id for turn in self.turns for file in files_of(turn.parts or ())))

    @classmethod
    def from_rows(cls, rows: SessionRows) -> Self:
        """The record for a session that was read from SQL. Its files are large, and are left for the caller."""
        return cls.from_row(
            rows.session,
            format=FORMAT,
            version=VERSION,
            files=[],
            user=rows.session["user_id"],
            turns=[TurnRecord.from_turn_row(row) for row in cooperatively(rows.turns)],
            summaries=[SummaryRecord.from_row(row) for row in rows.summaries],
            notes=[NoteRecord.from_row(row) for row in rows.notes],
            cases=[
                CaseRecord.model_validate({name: row[name] for name in CaseRecord.model_fields}) for row in rows.cases
            ],
            frames={row["digest"]: PromptFormat.from_json(row["frame"]) for row in rows.prompt_formats},
        )

    def to_rows(self, approval_deadline: datetime) -> SessionRows:
        """The rows to restore. The deadline is for the requests to staff that a running turn had made."""
        own = self.model_dump(
            exclude={"format", "version", "user", "turns", "summaries", "frames", "files", "notes", "cases"}
        )
        return SessionRows(
            own | {"user_id": self.user, "turn_count": len(self.turns)},
            [{**it.to_row(approval_deadline), "withdrawn": self._is_withdrawn(it)} for it in cooperatively(self.turns)],
            [dict(summary) for summary in self.summaries],
            [{"digest": digest, "frame": frame.json} for digest, frame in self.frames.items()],
            [dict(note) for note in self.notes],
            [case.model_dump(mode="json") for case in self.cases],
        )

    def _is_withdrawn(self, turn: TurnRecord) -> bool:
        if self.version >= 3 or not turn.replaces:
            return turn.withdrawn
        has_superseded = self.turns[turn.replaces - 1].superseded_by == turn.number
        return turn.status in ("completed", "cancelled") and not (turn.reply or has_superseded)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        count, covered = len(self.turns), [summary.through for summary in self.summaries]
        if [turn.number for turn in self.turns] != list(range(1, count + 1)):
            raise ValueError("turns: they should be numbered from 1, with none missing")
        if self.window_start > count + 1:
            raise ValueError("window_start: it lies beyond the last turn")
        if len(set(covered)) < len(covered) or max(covered, default=0) > count:
            raise ValueError("summaries: each should end at a different turn of this session")
        if len({note.number for note in self.notes}) < len(self.notes):
            raise ValueError("notes: each should have a number of its own")
        if len({(it.suite, it.number) for it in self.cases if it.number <= count}) < len(self.cases):
            raise ValueError("cases: each should name a turn of this session, once in each suite")
        if sum(turn.status == "waiting" for turn in self.turns) > 1:
            raise ValueError("turns: only one can be waiting")
        if not {file.id for file in self.files} <= (used := set(self.used_file_ids)):
            raise ValueError("files: they should be among those that the turns have attached")
        for turn in cooperatively(self.turns):
            for manifest in turn.recipes:
                quoted = [*(n for run in manifest.window for n in run), *(passage[0] for passage in manifest.passages)]
                quoted += [
                    *(it.number for it in manifest.digest if not it.session_id),
                    *filter(None, [manifest.digest_turn]),
                ]
                known = manifest.format_digest in self.frames and (not manifest.summary or manifest.summary in covered)
                known = known and used.issuperset(excerpt[0] for excerpt in manifest.excerpts)
                if not (known and all(0 < number < turn.number for number in quoted)):
                    raise ValueError(f"turn {turn.number}: its prompt refers to something that is not in the session")
                if not _has_valid_references(manifest, turn.parts or ()):
                    raise ValueError(f"turn {turn.number}: its prompt has a malformed reference to a turn or a memory")
        return self


def _has_valid_references(manifest: PromptManifest, content: Content) -> bool:
    """What a prompt quoted from outside its session need not exist, but must be fit to be looked up."""
    return all(re.fullmatch(MEMORY_ID, memory_id) for memory_id, _ in manifest.memories) and all(
        re.fullmatch(SESSION_ID, it.session_id or "") and 0 < it.number <= MAX_TURN_NUMBER
        for it in manifest.references(content)
    )
