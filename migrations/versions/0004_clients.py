"""API keys, and what recognises a client's chats, histories and files."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "api_keys",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("scopes", sa.Text, nullable=False),
        sa.Column("user_header", sa.Text),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("revoked_at", sa.DateTime(timezone=True)),
        sa.PrimaryKeyConstraint("name", name="api_keys_pkey"),
        sa.UniqueConstraint("digest", name="api_keys_digest_key"),
    )
    op.add_column("sessions", sa.Column("origin", sa.Text))
    op.add_column("sessions", sa.Column("client_id", sa.Text))
    op.add_column("sessions", sa.Column("rewrites", sa.Integer, nullable=False, server_default="0"))
    _index_where_set("one_session_per_client_id", "sessions", "client_id", unique=True)
    op.add_column("turns", sa.Column("text_digest", sa.BigInteger))
    op.add_column("turns", sa.Column("history_digest", sa.BigInteger))
    op.add_column("turns", sa.Column("first_call_id", sa.Text))
    op.add_column("turns", sa.Column("echoes", sa.Text))
    _index_where_set("turns_by_text", "turns", "text_digest", "history_digest", "created_at")
    _index_where_set("turns_by_first_call", "turns", "first_call_id", "created_at")
    op.add_column("files", sa.Column("digest", sa.Text))
    _index_where_set("files_by_digest", "files", "digest")


def _index_where_set(name: str, table: str, column: str, *others: str, unique: bool = False) -> None:
    where = sa.text(f"{column} IS NOT NULL")
    op.create_index(
        name, table, ["user_id", column, *others], unique=unique, postgresql_where=where, sqlite_where=where
    )
