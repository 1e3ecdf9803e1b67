"""The large parts of open turns, and whether a failed turn's message stays in later prompts."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("turns", sa.Column("message_stays", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_table(
        "large_parts",
        sa.Column("session_key", sa.BigInteger, nullable=False),
        sa.Column("number", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("position", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("part", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("session_key", "number", "position", name="large_parts_pkey"),
        sa.ForeignKeyConstraint(
            ["session_key", "number"],
            ["turns.session_key", "turns.number"],
            name="large_parts_session_key_fkey",
            ondelete="CASCADE",
        ),
    )
