"""Background jobs, sessions that are written in stages, and an index of the turns that recall must not count."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("session_key", sa.BigInteger, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("run_at", sa.Double, nullable=False),
        sa.Column("requests", sa.Integer, nullable=False, server_default="0"),
        sa.Column("failures", sa.Integer, nullable=False, server_default="0"),
        sa.Column("worker", sa.Text),
        sa.Column("lease_until", sa.Double),
        sa.PrimaryKeyConstraint("session_key", "kind", name="jobs_pkey"),
        sa.ForeignKeyConstraint(["session_key"], ["sessions.key"], name="jobs_session_key_fkey", ondelete="CASCADE"),
    )
    op.create_index("jobs_of_owner", "jobs", ["owner", "kind"])
    for name, table, columns, condition, unique in [
        ("waiting_jobs", "jobs", ["run_at"], "worker IS NULL", False),
        ("one_running_job_per_owner", "jobs", ["owner", "kind"], "worker IS NOT NULL", True),
        (
            "discarded_turns",
            "turns",
            ["session_key", "number"],
            "superseded_by IS NOT NULL OR status = 'failed'",
            False,
        ),
    ]:
        where = sa.text(condition)
        op.create_index(name, table, columns, unique=unique, postgresql_where=where, sqlite_where=where)
    # Last, because on PostgreSQL it locks `sessions` until the migration is committed.
    op.add_column("sessions", sa.Column("staged_until", sa.Double))
