"""Cases, waits, notes, requests for approval that outlive their turns, and events that belong to no session."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("follow_up", sa.Text))
    op.add_column("sessions", sa.Column("waiting_since", sa.DateTime(timezone=True)))
    op.add_column("sessions", sa.Column("answer_by", sa.DateTime(timezone=True)))
    op.add_column("sessions", sa.Column("contact", sa.Text))
    op.add_column("sessions", sa.Column("language", sa.Text))
    op.execute(
        "UPDATE sessions SET follow_up = 'asked', waiting_since = handed_over_at "
        "WHERE handler = 'human' AND assignee IS NULL"
    )
    _partial_index("open_cases", "sessions", ["created_at", "key"], "follow_up IS NOT NULL")
    _partial_index("waiting_users", "sessions", ["answer_by"], "answer_by IS NOT NULL")

    op.add_column("turns", sa.Column("by_service", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("turns", sa.Column("requests_expire_at", sa.Double))
    op.execute("UPDATE turns SET awaits_staff = false WHERE awaits_staff AND status <> 'waiting'")
    op.drop_index("handed_over_turns", "turns")
    _partial_index("desk_turns", "turns", ["user_id", "created_at"], "handed_over OR by_service")
    _partial_index("turns_awaiting_staff", "turns", ["created_at"], "awaits_staff")
    _partial_index(
        "expiring_requests", "turns", ["session_key", "requests_expire_at"], "requests_expire_at IS NOT NULL"
    )

    op.create_table(
        "notes",
        sa.Column("session_key", sa.BigInteger, nullable=False),
        sa.Column("number", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("author", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("session_key", "number", name="notes_pkey"),
        sa.ForeignKeyConstraint(["session_key"], ["sessions.key"], name="notes_session_key_fkey", ondelete="CASCADE"),
    )
    with op.batch_alter_table("deliveries") as deliveries:
        deliveries.alter_column("session_key", nullable=True)


def _partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    op.create_index(name, table, columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))
