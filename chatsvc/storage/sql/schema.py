"""The tables, as the newest migration leaves them. docs/internals/storage.md describes them."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from chatsvc.domain import lifecycle


class UtcDateTime(sa.TypeDecorator[datetime]):
    """A time that is stored and read in UTC, whatever zone the database or this process is set to."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        """Convert to UTC before writing, since SQLite would drop the offset."""
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        """Give a time that was read the UTC zone."""
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class DatabaseClock(FunctionElement[float]):
    """Seconds since the epoch by the database's clock, so that leases do not depend on machines agreeing."""

    type = sa.Double()
    inherit_cache = True


CLOCK_SQL = {
    "postgresql": "date_part('epoch', clock_timestamp())",
    "sqlite": "((julianday('now') - 2440587.5) * 86400)",
}


@compiles(DatabaseClock)
def _clock(_element: DatabaseClock, compiler: Any, **_: Any) -> str:
    return CLOCK_SQL[compiler.dialect.name]


class Lines(FunctionElement[str]):
    """An aggregate that joins texts with line breaks."""

    type = sa.Text()
    inherit_cache = True


@compiles(Lines)
def _lines(element: Lines, compiler: Any, **options: Any) -> str:
    name = "string_agg" if compiler.dialect.name == "postgresql" else "group_concat"
    return f"{name}({compiler.process(element.clauses, **options)}, '\n')"


metadata = sa.MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_name)s_key",
    }
)


def _session_key() -> sa.Column[int]:
    return sa.Column("session_key", sa.BigInteger, sa.ForeignKey("sessions.key", ondelete="CASCADE"), primary_key=True)


def _belongs_to(table: str) -> sa.ForeignKeyConstraint:
    turn = ["session_key", "number"]
    return sa.ForeignKeyConstraint(turn, [f"{table}.{column}" for column in turn], ondelete="CASCADE")


def _count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, nullable=False, server_default="0")


def _total(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _partial_index(name: str, *columns: str, where: str, unique: bool = False) -> sa.Index:
    return sa.Index(name, *columns, unique=unique, postgresql_where=sa.text(where), sqlite_where=sa.text(where))


sessions = sa.Table(
    "sessions",
    metadata,
    sa.Column("key", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("profile", sa.Text, nullable=False),
    sa.Column("title", sa.Text),
    sa.Column("metadata", sa.JSON, nullable=False),
    _count("turn_count"),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("last_active_at", UtcDateTime, nullable=False),
    sa.Column("closed_at", UtcDateTime),
    sa.Column("deleted_at", UtcDateTime),
    _flag("erasing"),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("window_start", sa.Integer, nullable=False, server_default="1"),
    sa.Column("frame_digest", sa.Text),
    # Set, together with `erasing`, while a large session is being written. After this time it counts as abandoned.
    sa.Column("staged_until", sa.Double),
    _count("queued_turns"),
    _flag("has_documents"),
    sa.Column("origin", sa.Text),
    sa.Column("client_id", sa.Text),
    _count("rewrites"),
    # A migration sets it to have the turns from this number on indexed again. New rows have none.
    sa.Column("reindex_from", sa.Integer, server_default="0", default=sa.null()),
    sa.Column("handler", sa.Text, nullable=False, server_default="bot"),
    sa.Column("assignee", sa.Text),
    sa.Column("handover_reason", sa.Text),
    sa.Column("handed_over_at", UtcDateTime),
    sa.Column("backend_metadata", sa.JSON(none_as_null=True)),
    _flag("title_by_model"),
    _total("changes"),  # see `storage/changes.py`
    sa.Column("follow_up", sa.Text),  # see `FollowUp`
    sa.Column("waiting_since", UtcDateTime),
    sa.Column("answer_by", UtcDateTime),  # the session then goes back to the model, unless staff have written
    sa.Column("contact", sa.Text),
    sa.Column("language", sa.Text),
    _partial_index("open_cases", "created_at", "key", where="follow_up IS NOT NULL"),
    _partial_index("waiting_users", "answer_by", where="answer_by IS NOT NULL"),
    _partial_index("handed_over_sessions", "created_at", "key", where="handler = 'human'"),
    _partial_index("sessions_to_reindex", "key", where="reindex_from IS NOT NULL"),
    _partial_index("one_session_per_client_id", "user_id", "client_id", where="client_id IS NOT NULL", unique=True),
    sa.Index("sessions_of_user", "user_id", "last_active_at", "key"),
    sa.Index("sessions_by_activity", "last_active_at", "key"),
    sa.Index("sessions_by_creation", "created_at", "key"),
    _partial_index("half_erased_sessions", "key", where="erasing"),
    sqlite_autoincrement=True,
)

turns = sa.Table(
    "turns",
    metadata,
    _session_key(),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("profile", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("finish_reason", sa.Text),
    sa.Column("error_code", sa.Text),
    sa.Column("error_message", sa.Text),
    sa.Column("model", sa.Text),
    _flag("imported"),
    _flag("opening"),
    sa.Column("replaces", sa.Integer),
    sa.Column("superseded_by", sa.Integer),
    sa.Column("rating", sa.Text),
    sa.Column("comment", sa.Text),
    _count("prompt_tokens"),
    _count("reply_tokens"),
    _count("cached_tokens"),
    sa.Column("first_token_ms", sa.Integer),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("finished_at", UtcDateTime),
    sa.Column("tokens", sa.Integer),
    sa.Column("counted_by", sa.Text),
    sa.Column("idempotency_key", sa.Text),
    sa.Column("request_digest", sa.Text),
    sa.Column("message_id", sa.Text),
    sa.Column("worker", sa.Text),
    sa.Column("lease_until", sa.Double),
    _flag("cancel_requested"),
    _count("reasoning_tokens"),
    _count("revision"),
    _count("attempt"),
    _flag("used_tools"),
    _flag("withdrawn"),
    sa.Column("parent", sa.Integer),  # see TurnTree
    # The long columns come last, so that SQLite can read the others without them.
    sa.Column("steps", sa.Text),  # a JSON list of Step, if the turn used tools
    sa.Column("options", sa.Text),  # TurnOptions as JSON, while the turn can be taken further
    sa.Column("parts", sa.Text),  # a JSON list of Part, unless the reply is all there is
    sa.Column("recipes", sa.Text),  # a JSON list of PromptManifest
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("reply", sa.Text, nullable=False, server_default=""),
    sa.Column("text_digest", sa.BigInteger),  # these three find the turn when a client sends it again
    sa.Column("history_digest", sa.BigInteger),  # of the turns before it, if they came with it
    sa.Column("first_call_id", sa.Text),
    sa.Column("echoes", sa.Text),  # `Turn.response_fields` as JSON
    _flag("handed_over"),
    _flag("awaits_staff"),
    sa.Column("change_number", sa.BigInteger),
    _count("cache_write_tokens"),
    sa.Column("omitted", sa.Text),  # `Omitted` as JSON
    _flag("message_stays"),
    sa.Column("forgotten", sa.Text),  # see `Forgotten`
    _flag("by_service"),
    sa.Column("requests_expire_at", sa.Double),  # the first of its open requests for approval does
    sa.Column("profile_version", sa.Text),
    sa.CheckConstraint(
        "status IN ('queued', 'running', 'waiting', 'completed', 'cancelled', 'failed')", name="turns_status_check"
    ),
    _partial_index("one_open_turn", "session_key", where=lifecycle.IS_OPEN, unique=True),
    _partial_index("running_turns", "session_key", where="status = 'running'"),
    _partial_index("queued_turns", "session_key", "number", where="status = 'queued'"),
    _partial_index(
        "one_turn_per_idempotency_key", "user_id", "idempotency_key", where=lifecycle.HOLDS_KEY, unique=True
    ),
    sa.Index("turns_by_creation", "created_at", "session_key", "number"),
    sa.Index("turns_of_user", "user_id", "created_at", "session_key", "number"),
    _partial_index("turns_by_message_id", "session_key", "message_id", where="message_id IS NOT NULL"),
    _partial_index(
        "turns_by_text", "user_id", "text_digest", "history_digest", "created_at", where="text_digest IS NOT NULL"
    ),
    _partial_index("turns_by_first_call", "user_id", "first_call_id", "created_at", where="first_call_id IS NOT NULL"),
    _partial_index("rated_turns", "rating", "created_at", where="rating IS NOT NULL"),
    _partial_index("commented_turns", "created_at", where="comment IS NOT NULL"),
    _partial_index("unhappy_turns", "status", "created_at", where="status IN ('cancelled', 'failed')"),
    _partial_index("discarded_turns", "session_key", "number", where=lifecycle.IS_DISCARDED),
    _partial_index("desk_turns", "user_id", "created_at", where="handed_over OR by_service"),
    _partial_index("turns_awaiting_staff", "created_at", where="awaits_staff"),
    _partial_index("expiring_requests", "session_key", "requests_expire_at", where="requests_expire_at IS NOT NULL"),
    _partial_index("turns_by_change", "session_key", "change_number", where="change_number IS NOT NULL"),
)

# While a turn is running or waiting, its large parts are kept here, so that each is written once and not at every step.
large_parts = sa.Table(
    "large_parts",
    metadata,
    sa.Column("session_key", sa.BigInteger, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("part", sa.Text, nullable=False),
    _belongs_to("turns"),
)

passages = sa.Table(
    "passages",
    metadata,
    sa.Column("session_key", sa.BigInteger, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("data", sa.LargeBinary, nullable=False),  # see `pack_turn`
    _belongs_to("turns"),
)

vectors = sa.Table(
    "vectors",
    metadata,
    sa.Column("session_key", sa.BigInteger, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),  # a signed byte for each dimension of each passage
    _belongs_to("passages"),
)

memories = sa.Table(
    "memories",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("session_key", sa.BigInteger),  # these two name the turn in which the model saved it, if it did
    sa.Column("number", sa.Integer),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("updated_at", UtcDateTime, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    _belongs_to("turns"),
    sa.Index("memories_of_user", "user_id"),
    sa.Index("memories_of_turn", "session_key", "number"),
)

summaries = sa.Table(
    "summaries",
    metadata,
    _session_key(),
    sa.Column("through", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("model", sa.Text),
    _count("prompt_tokens"),
    _count("reply_tokens"),
    _count("cached_tokens"),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
    sa.Index("summaries_by_creation", "created_at"),
)

notes = sa.Table(
    "notes",
    metadata,
    _session_key(),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("author", sa.Text, nullable=False),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
)

# Each row is a PromptFormat as JSON. They are kept per session, because a system text can hold a user's JWT claims
# and must be erased with the session.
prompt_formats = sa.Table(
    "frames",
    metadata,
    _session_key(),
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("frame", sa.Text, nullable=False),
)

files = sa.Table(
    "files",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("user_id", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("media_type", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("width", sa.Integer),
    sa.Column("height", sa.Integer),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("expires_at", UtcDateTime),  # set only while no turn has attached the file
    sa.Column("digest", sa.Text),  # see `file_digest`
    sa.Column("caveats", sa.Text),  # `Caveats` as JSON, if it has any
    sa.Index("files_of_user", "user_id"),
    _partial_index("files_by_digest", "user_id", "digest", where="digest IS NOT NULL"),
    _partial_index("unused_files", "expires_at", where="expires_at IS NOT NULL"),
)

# Apart from `files`, because SQLite writes a whole row again when one of its columns changes.
file_contents = sa.Table(
    "file_contents",
    metadata,
    sa.Column("file_id", sa.Text, sa.ForeignKey("files.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("passages", sa.LargeBinary),  # for a document; see `pack_document`
    sa.Column("for_model", sa.Text, nullable=False),
    sa.Column("original", sa.LargeBinary, nullable=False),
)

scans = sa.Table(
    "scans",
    metadata,
    sa.Column("file_id", sa.Text, sa.ForeignKey("files.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("page", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("url", sa.Text, nullable=False),
)

attachments = sa.Table(
    "attachments",
    metadata,
    _session_key(),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("file_id", sa.Text, sa.ForeignKey("files.id"), primary_key=True),
    sa.Index("attachments_of_file", "file_id"),
)

jobs = sa.Table(
    "jobs",
    metadata,
    _session_key(),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),  # a digest of the user's name
    sa.Column("run_at", sa.Double, nullable=False),
    _count("requests"),
    _count("failures"),
    sa.Column("worker", sa.Text),
    sa.Column("lease_until", sa.Double),
    _partial_index("waiting_jobs", "run_at", where="worker IS NULL"),
    sa.Index("jobs_of_owner", "owner", "kind"),
    _partial_index("one_running_job_per_owner", "owner", "kind", where="worker IS NOT NULL", unique=True),
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    sa.Column("key", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("session_key", sa.BigInteger, sa.ForeignKey("sessions.key", ondelete="CASCADE")),  # null for a budget
    sa.Column("receiver", sa.Text, nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("due_at", sa.Double),  # null once all its attempts have failed
    _count("attempts"),
    sa.Column("last_error", sa.Text),
    sa.Column("body", sa.Text, nullable=False),
    sa.Index("deliveries_of_session", "session_key", "receiver", "due_at"),
)

ledger = sa.Table(
    "ledger",
    metadata,
    sa.Column("user_id", sa.Text, primary_key=True),  # empty for users who have been erased
    sa.Column("period", sa.Integer, primary_key=True, autoincrement=False),  # quarter hours since the epoch
    *(sa.Column(name, sa.Text, primary_key=True) for name in ("profile", "model", "purpose")),
    *(_total(f"{kind}_tokens") for kind in ("prompt", "reply", "cached", "reasoning", "unpriced")),
    sa.Column("cost", sa.Double, nullable=False, server_default="0"),
    _total("cache_write_tokens"),
    sa.Index("ledger_by_period", "period"),
)

recent_requests = sa.Table(
    "recent_requests",
    metadata,
    sa.Column("user_id", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("session_key", sa.BigInteger, sa.ForeignKey("sessions.key", ondelete="CASCADE"), nullable=False),
    sa.Column("number", sa.Integer, nullable=False),  # of the last turn that the request stored
    sa.Column("is_marked", sa.Boolean, nullable=False),  # its client had marked it as a retry
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("retried_at", UtcDateTime),
    sa.Index("recent_requests_of_session", "session_key"),
    sa.Index("recent_requests_by_creation", "created_at"),
)

collections = sa.Table(
    "collections",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("version", sa.Text, nullable=False),  # it changes with anything that a search reads
    sa.Column("updated_at", UtcDateTime, nullable=False),
)

articles = sa.Table(
    "articles",
    metadata,
    sa.Column("key", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("collection", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("is_published", sa.Boolean, nullable=False),
    sa.Column("title", sa.Text, nullable=False),
    sa.Column("url", sa.Text),
    sa.Column("warnings", sa.Text, nullable=False),  # a JSON list
    sa.Column("file_stamp", sa.Text),  # the size and times of its file
    sa.Column("file_digest", sa.Text),
    sa.Column("updated_at", UtcDateTime, nullable=False),
    sa.Column("passages", sa.LargeBinary, nullable=False),  # the keywords of its chunks
    sa.Column("text", sa.Text, nullable=False),
    sa.Index("articles_by_id", "collection", "id"),
)

chunks = sa.Table(
    "chunks",
    metadata,
    sa.Column("article_key", sa.BigInteger, sa.ForeignKey("articles.key", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("page", sa.Integer),
    sa.Column("text", sa.Text, nullable=False),
)

article_vectors = sa.Table(
    "article_vectors",
    metadata,
    sa.Column("article_key", sa.BigInteger, sa.ForeignKey("articles.key", ondelete="CASCADE"), primary_key=True),
    sa.Column("model", sa.Text, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),  # a signed byte for each dimension of each chunk
)

api_keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False, unique=True),
    sa.Column("scopes", sa.Text, nullable=False),  # with spaces between
    sa.Column("user_header", sa.Text),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("revoked_at", UtcDateTime),
)

session_counters = sa.Table(
    "session_counters",
    metadata,
    sa.Column("prefix_digest", sa.Text, primary_key=True),
    _count("last"),
)

# The counters of rate limits, quotas and budgets.
allowances = sa.Table(
    "allowances",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("used", sa.BigInteger, nullable=False),
    sa.Column("resets_at", sa.Double, nullable=False),
)

# The status is a literal and not a parameter, because the planner uses a partial index only if it can see the value.
is_running = turns.c.status == sa.literal_column("'running'")
lease_has_expired = is_running & (turns.c.lease_until < DatabaseClock())
is_queued = turns.c.status == sa.literal_column("'queued'")
is_open = sa.text(f"({lifecycle.IS_OPEN})")
holds_idempotency_key = sa.text(lifecycle.HOLDS_KEY)
took_effect = sa.literal_column(lifecycle.TOOK_EFFECT, sa.Boolean)
is_usable = sa.literal_column(lifecycle.IS_USABLE, sa.Boolean)
is_quotable = sa.literal_column(lifecycle.IS_QUOTABLE, sa.Boolean)
was_in_prompts = sa.literal_column(lifecycle.WAS_IN_PROMPTS, sa.Boolean)

# It holds no filter and no text of any conversation, so erasure need not reach it.
replays = sa.Table(
    "replays",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("created_at", UtcDateTime, nullable=False),
    sa.Column("finished_at", UtcDateTime),
    sa.Column("summary", sa.Text),  # `Totals` as JSON
)

replay_results = sa.Table(
    "replay_results",
    metadata,
    sa.Column("session_key", sa.BigInteger, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("replay_id", sa.Text, primary_key=True),
    _count("size"),
    sa.Column("result", sa.Text),  # `Result` as JSON, once the turn has been replayed
    sa.Column("manifests", sa.Text),
    _belongs_to("turns"),
    sa.Index("results_in_order", "replay_id", "session_key", "number"),
    sa.Index("results_by_size", "replay_id", "size", "session_key", "number"),
)

# As `prompt_formats`, for the prompts of replays.
replay_formats = sa.Table(
    "replay_formats",
    metadata,
    _session_key(),
    sa.Column("replay_id", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("frame", sa.Text, nullable=False),
)

cases = sa.Table(
    "cases",
    metadata,
    sa.Column("session_key", sa.BigInteger, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("suite", sa.Text, primary_key=True),
    sa.Column("expectations", sa.JSON, nullable=False),
    _belongs_to("turns"),
)
