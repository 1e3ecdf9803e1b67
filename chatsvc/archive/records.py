"""The export's line: one whole session. It is a public format, so its fields are listed here and not taken from SQL."""

from typing import Annotated, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, model_validator

from chatsvc.domain import MAX_TURN_NUMBER, SESSION_ID, FinishReason, Rating, TurnStatus
from chatsvc.prompts.frame import Frame
from chatsvc.prompts.recipe import Recipe, load_recipes, write_recipes
from chatsvc.storage.backup import Row, SessionRows
from chatsvc.storage.turns import INTERRUPTED
from chatsvc.validation import Instant, Metadata, Name, Text

FORMAT = "chatsvc"
VERSION = 1

Count = Annotated[int, Field(ge=0, le=MAX_TURN_NUMBER)]
Number = Annotated[int, Field(ge=1, le=MAX_TURN_NUMBER)]


class Record(BaseModel):
    # A field that this program does not know would be lost in silence.
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def of(cls, row: Row, **changed: object) -> Self:
        values = {**row, **changed}
        return cast(Self, cls.model_construct(**{name: values[name] for name in cls.model_fields}))


class Spending(Record):
    model: Text | None
    prompt_tokens: Count
    reply_tokens: Count
    cached_tokens: Count
    created_at: Instant


class SummaryRecord(Spending):
    through: Number
    text: Text


class TurnRecord(Spending):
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
    recipes: list[Recipe]

    def row(self) -> Row:
        values = vars(self) | {"recipes": write_recipes(self.recipes)}
        if self.status == "running":  # no worker here is running it
            values |= {"status": "failed", "error_code": INTERRUPTED.code, "error_message": INTERRUPTED.message}
        return values


class SessionRecord(Record):
    format: Literal["chatsvc"]
    version: Literal[1]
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
    turns: list[TurnRecord]
    summaries: list[SummaryRecord]
    frames: dict[Name, Frame]

    @classmethod
    def from_rows(cls, rows: SessionRows) -> Self:
        return cls.of(
            rows.session,
            format=FORMAT,
            version=VERSION,
            user=rows.session["user_id"],
            turns=[TurnRecord.of(row, recipes=load_recipes(row["recipes"] or "[]")) for row in rows.turns],
            summaries=[SummaryRecord.of(row) for row in rows.summaries],
            frames={row["digest"]: Frame.from_json(row["frame"]) for row in rows.frames},
        )

    def rows(self) -> SessionRows:
        own = self.model_dump(exclude={"format", "version", "user", "turns", "summaries", "frames"})
        return SessionRows(
            own | {"user_id": self.user, "turn_count": len(self.turns)},
            [turn.row() for turn in self.turns],
            [vars(summary) for summary in self.summaries],
            [{"digest": digest, "frame": frame.json} for digest, frame in self.frames.items()],
        )

    @model_validator(mode="after")
    def _references_hold(self) -> Self:
        count, covered = len(self.turns), [summary.through for summary in self.summaries]
        if [turn.number for turn in self.turns] != list(range(1, count + 1)):
            raise ValueError("turns: they should be numbered from 1, with none missing")
        if self.window_start > count + 1:
            raise ValueError("window_start: it lies beyond the last turn")
        if len(set(covered)) < len(covered) or max(covered, default=0) > count:
            raise ValueError("summaries: each should end at a different turn of this session")
        for turn in self.turns:
            for recipe in turn.recipes:
                quoted = [*(n for run in recipe.window for n in run), *(passage[0] for passage in recipe.passages)]
                known = recipe.frame in self.frames and (not recipe.summary or recipe.summary in covered)
                if not (known and all(0 < number < turn.number for number in quoted)):
                    raise ValueError(f"turn {turn.number}: its prompt refers to something that is not in the session")
        return self
