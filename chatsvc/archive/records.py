"""The format of a line of the JSONL export: one whole session.

The format is public and versioned, so its fields are listed here and not derived from the tables.
"""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from chatsvc.concurrency import TimeSlice, cooperatively
from chatsvc.domain.sessions import SESSION_ID
from chatsvc.domain.turns import MAX_TURN_NUMBER, FinishReason, Rating, TurnStatus
from chatsvc.domain.validation import Instant, Metadata, Name, Text
from chatsvc.prompts.format import PromptFormat
from chatsvc.prompts.manifest import PromptManifest, dump_manifests, load_manifests
from chatsvc.storage.archive.backup import SessionRows
from chatsvc.storage.bulk import Row
from chatsvc.storage.turns import WORKER_LOST

FORMAT = "chatsvc"
VERSION = 2
# Version 2 added `refusal_patterns` to the formats of prompts.
READABLE_VERSIONS = (1, 2)

Count = Annotated[int, Field(ge=0, le=MAX_TURN_NUMBER)]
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

    def to_row(self) -> Row:
        """The row to restore. A turn that was running at the export is restored as interrupted."""
        values = dict(self) | {"recipes": dump_manifests(self.recipes)}
        if self.status == "running":  # no worker of this service is running it
            values |= {"status": "failed", "error_code": WORKER_LOST.code, "error_message": WORKER_LOST.message}
        return values


class SessionRecord(Record):
    """A session with everything that belongs to it. `frames` has the formats of its prompts, by digest."""

    format: Literal["chatsvc"]
    version: Literal[1, 2]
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

    @classmethod
    def from_rows(cls, rows: SessionRows) -> Self:
        """The record for a session that was read from SQL."""
        return cls.from_row(
            rows.session,
            format=FORMAT,
            version=VERSION,
            user=rows.session["user_id"],
            turns=[
                TurnRecord.from_row(row, recipes=load_manifests(row["recipes"] or "[]"))
                for row in cooperatively(rows.turns)
            ],
            summaries=[SummaryRecord.from_row(row) for row in rows.summaries],
            frames={row["digest"]: PromptFormat.from_json(row["frame"]) for row in rows.prompt_formats},
        )

    def to_rows(self) -> SessionRows:
        """The rows to restore."""
        own = self.model_dump(exclude={"format", "version", "user", "turns", "summaries", "frames"})
        return SessionRows(
            own | {"user_id": self.user, "turn_count": len(self.turns)},
            [turn.to_row() for turn in cooperatively(self.turns)],
            [dict(summary) for summary in self.summaries],
            [{"digest": digest, "frame": frame.json} for digest, frame in self.frames.items()],
        )

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        count, covered = len(self.turns), [summary.through for summary in self.summaries]
        if [turn.number for turn in self.turns] != list(range(1, count + 1)):
            raise ValueError("turns: they should be numbered from 1, with none missing")
        if self.window_start > count + 1:
            raise ValueError("window_start: it lies beyond the last turn")
        if len(set(covered)) < len(covered) or max(covered, default=0) > count:
            raise ValueError("summaries: each should end at a different turn of this session")
        for turn in cooperatively(self.turns):
            for manifest in turn.recipes:
                quoted = [*(n for run in manifest.window for n in run), *(passage[0] for passage in manifest.passages)]
                known = manifest.format_digest in self.frames and (not manifest.summary or manifest.summary in covered)
                if not (known and all(0 < number < turn.number for number in quoted)):
                    raise ValueError(f"turn {turn.number}: its prompt refers to something that is not in the session")
        return self
