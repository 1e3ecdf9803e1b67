"""The version of the profile that answered a turn, replays with their results, and saved cases."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.add_column("turns", sa.Column("profile_version", sa.Text))
    op.create_table(
        "replays",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("summary", sa.Text),
        sa.PrimaryKeyConstraint("id", name="replays_pkey"),
    )
    op.create_table(
        "replay_results",
        *_of_turn("replay_results"),
        sa.Column("replay_id", sa.Text, nullable=False),
        sa.Column("size", sa.Integer, nullable=False, server_default="0"),
        sa.Column("result", sa.Text),
        sa.Column("manifests", sa.Text),
        sa.PrimaryKeyConstraint("session_key", "number", "replay_id", name="replay_results_pkey"),
    )
    op.create_index("results_in_order", "replay_results", ["replay_id", "session_key", "number"])
    op.create_index("results_by_size", "replay_results", ["replay_id", "size", "session_key", "number"])
    op.create_table(
        "replay_formats",
        sa.Column("session_key", sa.BigInteger, nullable=False),
        sa.Column("replay_id", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("frame", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("session_key", "replay_id", "digest", name="replay_formats_pkey"),
        sa.ForeignKeyConstraint(
            ["session_key"], ["sessions.key"], name="replay_formats_session_key_fkey", ondelete="CASCADE"
        ),
    )
    op.create_table(
        "cases",
        *_of_turn("cases"),
        sa.Column("suite", sa.Text, nullable=False),
        sa.Column("expectations", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("session_key", "number", "suite", name="cases_pkey"),
    )


def _of_turn(table: str) -> list[sa.schema.SchemaItem]:
    return [
        sa.Column("session_key", sa.BigInteger, nullable=False),
        sa.Column("number", sa.Integer, nullable=False, autoincrement=False),
        sa.ForeignKeyConstraint(
            ["session_key", "number"],
            ["turns.session_key", "turns.number"],
            name=f"{table}_session_key_number_fkey",
            ondelete="CASCADE",
        ),
    ]
