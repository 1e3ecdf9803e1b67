"""The recent requests that came with no idempotency key, and the mark on sessions whose turns lack their digests."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "recent_requests",
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("session_key", sa.BigInteger, nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("is_marked", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("retried_at", sa.DateTime(timezone=True)),
        sa.PrimaryKeyConstraint("user_id", "digest", name="recent_requests_pkey"),
        sa.ForeignKeyConstraint(
            ["session_key"], ["sessions.key"], name="recent_requests_session_key_fkey", ondelete="CASCADE"
        ),
    )
    op.create_index("recent_requests_of_session", "recent_requests", ["session_key"])
    op.create_index("recent_requests_by_creation", "recent_requests", ["created_at"])
    op.execute(
        """UPDATE sessions SET reindex_from = 0
        WHERE key IN (SELECT session_key FROM turns WHERE text_digest IS NULL AND status = 'completed')"""
    )
