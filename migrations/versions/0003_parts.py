"""Turns made of parts, queued and waiting turns, selected versions, and files."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _turns()
    _files()
    op.add_column("sessions", _required("queued_turns", sa.Integer, "0"))
    op.add_column("sessions", _required("has_documents", sa.Boolean, sa.false()))


def _required(name: str, kind: Any, default: Any = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def _partial_index(name: str, table: str, columns: list[str], condition: str, *, unique: bool = False) -> None:
    where = sa.text(condition)
    op.create_index(name, table, columns, unique=unique, postgresql_where=where, sqlite_where=where)


def _turns() -> None:
    for name in ("one_running_turn", "one_turn_per_idempotency_key", "discarded_turns"):
        op.drop_index(name, "turns")
    # SQLite cannot change a constraint, so there the table is copied. Its long columns stay last.
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    place: dict[str, Any] = {"insert_before": "recipes"} if is_sqlite else {}
    with op.batch_alter_table("turns", recreate="always" if is_sqlite else "never") as turns:
        for column in [
            _required("reasoning_tokens", sa.Integer, "0"),
            _required("revision", sa.Integer, "0"),
            _required("attempt", sa.Integer, "0"),
            _required("used_tools", sa.Boolean, sa.false()),
            _required("withdrawn", sa.Boolean, sa.false()),
            sa.Column("parent", sa.Integer),
            sa.Column("steps", sa.Text),
            sa.Column("options", sa.Text),
            sa.Column("parts", sa.Text),
        ]:
            turns.add_column(column, **place)
        turns.drop_constraint("turns_status_check", type_="check")
        turns.create_check_constraint(
            "turns_status_check", "status IN ('queued', 'running', 'waiting', 'completed', 'cancelled', 'failed')"
        )
    op.execute(
        """UPDATE turns SET withdrawn = true
        WHERE replaces IS NOT NULL AND status IN ('completed', 'cancelled') AND reply = '' AND NOT EXISTS (
            SELECT 1 FROM turns AS replaced WHERE replaced.session_key = turns.session_key
                AND replaced.number = turns.replaces AND replaced.superseded_by = turns.number)"""
    )
    _partial_index("one_open_turn", "turns", ["session_key"], "status = 'running' OR status = 'waiting'", unique=True)
    _partial_index("running_turns", "turns", ["session_key"], "status = 'running'")
    _partial_index("queued_turns", "turns", ["session_key", "number"], "status = 'queued'")
    keyed = "idempotency_key IS NOT NULL AND (status <> 'failed' OR used_tools)"
    _partial_index("one_turn_per_idempotency_key", "turns", ["user_id", "idempotency_key"], keyed, unique=True)
    discarded = "superseded_by IS NOT NULL OR withdrawn OR (status = 'failed' AND NOT used_tools)"
    _partial_index("discarded_turns", "turns", ["session_key", "number"], discarded)


def _files() -> None:
    op.create_table(
        "files",
        _required("id", sa.Text),
        _required("user_id", sa.Text),
        _required("name", sa.Text),
        _required("media_type", sa.Text),
        _required("size", sa.BigInteger),
        sa.Column("width", sa.Integer),
        sa.Column("height", sa.Integer),
        _required("created_at", sa.DateTime(timezone=True)),
        sa.Column("expires_at", sa.DateTime(timezone=True)),
        sa.PrimaryKeyConstraint("id", name="files_pkey"),
    )
    _partial_index("unused_files", "files", ["expires_at"], "expires_at IS NOT NULL")
    op.create_index("files_of_user", "files", ["user_id"])
    op.create_table(
        "file_contents",
        _required("file_id", sa.Text),
        sa.Column("passages", sa.LargeBinary),
        _required("for_model", sa.Text),
        _required("original", sa.LargeBinary),
        sa.PrimaryKeyConstraint("file_id", name="file_contents_pkey"),
        sa.ForeignKeyConstraint(["file_id"], ["files.id"], name="file_contents_file_id_fkey", ondelete="CASCADE"),
    )
    op.create_table(
        "attachments",
        _required("session_key", sa.BigInteger),
        _required("number", sa.Integer),
        _required("file_id", sa.Text),
        sa.PrimaryKeyConstraint("session_key", "number", "file_id", name="attachments_pkey"),
        sa.ForeignKeyConstraint(
            ["session_key"], ["sessions.key"], name="attachments_session_key_fkey", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["file_id"], ["files.id"], name="attachments_file_id_fkey"),
    )
    op.create_index("attachments_of_file", "attachments", ["file_id"])
