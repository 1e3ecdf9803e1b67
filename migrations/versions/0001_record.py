"""Sessions, turns, summaries, prompt frames, counters and the search index."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    _sessions()
    _turns()
    _prompt_parts()
    _counters()
    _search_index()


def _required(name: str, kind: Any, default: Any = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def _usage() -> list[sa.Column[Any]]:
    return [_required(name, sa.Integer, "0") for name in ("prompt_tokens", "reply_tokens", "cached_tokens")]


def _child_table(name: str, key: sa.Column[Any], *columns: Any) -> None:
    op.create_table(
        name,
        _required("session_key", sa.BigInteger),
        key,
        *columns,
        sa.PrimaryKeyConstraint("session_key", key.name, name=f"{name}_pkey"),
        sa.ForeignKeyConstraint(["session_key"], ["sessions.key"], name=f"{name}_session_key_fkey", ondelete="CASCADE"),
    )


def _sessions() -> None:
    op.create_table(
        "sessions",
        _required("key", sa.BigInteger().with_variant(sa.Integer, "sqlite")),
        _required("id", sa.Text),
        _required("user_id", sa.Text),
        _required("profile", sa.Text),
        sa.Column("title", sa.Text),
        _required("metadata", sa.JSON),
        _required("turn_count", sa.Integer, "0"),
        _required("created_at", sa.DateTime(timezone=True)),
        _required("last_active_at", sa.DateTime(timezone=True)),
        sa.Column("closed_at", sa.DateTime(timezone=True)),
        sa.Column("deleted_at", sa.DateTime(timezone=True)),
        _required("erasing", sa.Boolean, sa.false()),
        _required("version", sa.Text),
        _required("window_start", sa.Integer, "1"),
        sa.Column("frame_digest", sa.Text),
        sa.PrimaryKeyConstraint("key", name="sessions_pkey"),
        sa.UniqueConstraint("id", name="sessions_id_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("sessions_of_user", "sessions", ["user_id", "last_active_at", "key"])
    op.create_index("sessions_by_activity", "sessions", ["last_active_at", "key"])
    op.create_index("sessions_by_creation", "sessions", ["created_at", "key"])
    erasing = sa.text("erasing")
    op.create_index("half_erased_sessions", "sessions", ["key"], postgresql_where=erasing, sqlite_where=erasing)


def _turns() -> None:
    _child_table(
        "turns",
        _required("number", sa.Integer),
        _required("user_id", sa.Text),
        _required("profile", sa.Text),
        _required("status", sa.Text),
        sa.Column("finish_reason", sa.Text),
        sa.Column("error_code", sa.Text),
        sa.Column("error_message", sa.Text),
        sa.Column("model", sa.Text),
        _required("imported", sa.Boolean, sa.false()),
        _required("opening", sa.Boolean, sa.false()),
        sa.Column("replaces", sa.Integer),
        sa.Column("superseded_by", sa.Integer),
        sa.Column("rating", sa.Text),
        sa.Column("comment", sa.Text),
        *_usage(),
        sa.Column("first_token_ms", sa.Integer),
        _required("created_at", sa.DateTime(timezone=True)),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("tokens", sa.Integer),
        sa.Column("counted_by", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("request_digest", sa.Text),
        sa.Column("message_id", sa.Text),
        sa.Column("worker", sa.Text),
        sa.Column("lease_until", sa.Double),
        _required("cancel_requested", sa.Boolean, sa.false()),
        sa.Column("recipes", sa.Text),
        _required("message", sa.Text),
        _required("reply", sa.Text, ""),
        sa.CheckConstraint("status IN ('running', 'completed', 'cancelled', 'failed')", name="turns_status_check"),
    )
    op.create_index("turns_by_creation", "turns", ["created_at", "session_key", "number"])
    op.create_index("turns_of_user", "turns", ["user_id", "created_at", "session_key", "number"])
    keyed = "idempotency_key IS NOT NULL AND status <> 'failed'"
    for name, columns, condition, unique in [
        ("one_running_turn", ["session_key"], "status = 'running'", True),
        ("one_turn_per_idempotency_key", ["user_id", "idempotency_key"], keyed, True),
        ("turns_by_message_id", ["session_key", "message_id"], "message_id IS NOT NULL", False),
        ("rated_turns", ["rating", "created_at"], "rating IS NOT NULL", False),
        ("unhappy_turns", ["status", "created_at"], "status IN ('cancelled', 'failed')", False),
    ]:
        where = sa.text(condition)
        op.create_index(name, "turns", columns, unique=unique, postgresql_where=where, sqlite_where=where)


def _prompt_parts() -> None:
    _child_table(
        "summaries",
        _required("through", sa.Integer),
        sa.Column("model", sa.Text),
        *_usage(),
        _required("created_at", sa.DateTime(timezone=True)),
        _required("text", sa.Text),
    )
    op.create_index("summaries_by_creation", "summaries", ["created_at"])
    _child_table("frames", _required("digest", sa.Text), _required("frame", sa.Text))


def _counters() -> None:
    op.create_table(
        "session_counters",
        _required("prefix_digest", sa.Text),
        _required("last", sa.Integer, "0"),
        sa.PrimaryKeyConstraint("prefix_digest", name="session_counters_pkey"),
    )
    op.create_table(
        "allowances",
        _required("digest", sa.Text),
        _required("used", sa.BigInteger),
        _required("resets_at", sa.Double),
        sa.PrimaryKeyConstraint("digest", name="allowances_pkey"),
    )


def _search_index() -> None:
    if op.get_bind().dialect.name == "sqlite":
        op.execute("CREATE VIRTUAL TABLE search_index USING fts5(terms, tokenize=ascii, detail=none, columnsize=0)")
        return
    op.execute('CREATE TABLE search_index (rowid bigint PRIMARY KEY, terms text[] COLLATE "C" NOT NULL)')
    # Every search reads the whole list of pending entries, so it is kept short.
    op.execute("CREATE INDEX search_index_terms ON search_index USING gin (terms) WITH (gin_pending_list_limit = 256)")
