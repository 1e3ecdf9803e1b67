"""Passages and vectors for recall, saved memories, and the mark on sessions whose search entries must be made again."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("reindex_from", sa.Integer, server_default="0"))
    marked = sa.text("reindex_from IS NOT NULL")
    op.create_index("sessions_to_reindex", "sessions", ["key"], postgresql_where=marked, sqlite_where=marked)
    _derived_table("passages", "turns")
    _derived_table("vectors", "passages", "model")
    op.create_table(
        "memories",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("session_key", sa.BigInteger),
        sa.Column("number", sa.Integer),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="memories_pkey"),
        _belongs_to("memories", "turns"),
    )
    op.create_index("memories_of_user", "memories", ["user_id"])
    op.create_index("memories_of_turn", "memories", ["session_key", "number"])


def _derived_table(name: str, parent: str, *more_of_key: str) -> None:
    op.create_table(
        name,
        sa.Column("session_key", sa.BigInteger, nullable=False),
        sa.Column("number", sa.Integer, nullable=False, autoincrement=False),
        *(sa.Column(column, sa.Text, nullable=False) for column in more_of_key),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("session_key", "number", *more_of_key, name=f"{name}_pkey"),
        _belongs_to(name, parent),
    )


def _belongs_to(table: str, parent: str) -> sa.ForeignKeyConstraint:
    turn = ["session_key", "number"]
    return sa.ForeignKeyConstraint(
        turn, [f"{parent}.{column}" for column in turn], name=f"{table}_session_key_fkey", ondelete="CASCADE"
    )
