"""Hand-over, the counter behind a session's live events, webhook deliveries, and the ledger of usage."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_QUARTER_HOUR = {
    "postgresql": "floor(date_part('epoch', {0}) / 900)",
    "sqlite": "strftime('%s', substr({0}, 1, 19)) / 900",
}


def upgrade() -> None:
    for column in (
        sa.Column("handler", sa.Text, nullable=False, server_default="bot"),
        sa.Column("assignee", sa.Text),
        sa.Column("handover_reason", sa.Text),
        sa.Column("handed_over_at", sa.DateTime(timezone=True)),
        sa.Column("backend_metadata", sa.JSON(none_as_null=True)),
        _flag("title_by_model"),
        _total("changes"),
    ):
        op.add_column("sessions", column)
    for column in (_flag("handed_over"), _flag("awaits_staff"), sa.Column("change_number", sa.BigInteger)):
        op.add_column("turns", column)
    _partial_index("handed_over_sessions", "sessions", ["created_at", "key"], "handler = 'human'")
    _partial_index("turns_by_change", "turns", ["session_key", "change_number"], "change_number IS NOT NULL")
    _partial_index("handed_over_turns", "turns", ["user_id", "created_at"], "handed_over")
    _partial_index("commented_turns", "turns", ["created_at"], "comment IS NOT NULL")
    _create_deliveries()
    _create_ledger()
    _fill_ledger()


def _create_deliveries() -> None:
    op.create_table(
        "deliveries",
        sa.Column("key", sa.BigInteger().with_variant(sa.Integer, "sqlite"), nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("session_key", sa.BigInteger, nullable=False),
        sa.Column("receiver", sa.Text, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("due_at", sa.Double),
        sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
        sa.Column("last_error", sa.Text),
        sa.Column("body", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("key", name="deliveries_pkey"),
        sa.UniqueConstraint("id", name="deliveries_id_key"),
        sa.ForeignKeyConstraint(
            ["session_key"], ["sessions.key"], name="deliveries_session_key_fkey", ondelete="CASCADE"
        ),
    )
    op.create_index("deliveries_of_session", "deliveries", ["session_key", "receiver", "due_at"])


def _create_ledger() -> None:
    op.create_table(
        "ledger",
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("period", sa.Integer, nullable=False, autoincrement=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("profile", "model", "purpose")),
        *(_total(f"{kind}_tokens") for kind in ("prompt", "reply", "cached", "reasoning", "unpriced")),
        sa.Column("cost", sa.Double, nullable=False, server_default="0"),
        sa.PrimaryKeyConstraint("user_id", "period", "profile", "model", "purpose", name="ledger_pkey"),
    )
    op.create_index("ledger_by_period", "ledger", ["period"])


def _fill_ledger() -> None:
    """The tokens of the turns and summaries that are still stored. No prices were known when they were used."""
    period = _QUARTER_HOUR[op.get_bind().dialect.name]
    for purpose, table, owner, reasoning in (
        ("turn", "turns", "turns", "turns.reasoning_tokens"),
        ("summary", "summaries", "sessions", "0"),
    ):
        op.get_bind().execute(
            sa.text(
                f"""INSERT INTO ledger (user_id, period, profile, model, purpose,
                    prompt_tokens, reply_tokens, cached_tokens, reasoning_tokens, unpriced_tokens)
                SELECT {owner}.user_id, {period.format(f"{table}.created_at")}, {owner}.profile, COALESCE(model, ''),
                    '{purpose}', sum(prompt_tokens), sum(reply_tokens), sum(cached_tokens), sum({reasoning}),
                    sum(prompt_tokens) + sum(reply_tokens)
                FROM {table} JOIN sessions ON sessions.key = session_key
                WHERE prompt_tokens > 0 OR reply_tokens > 0 GROUP BY 1, 2, 3, 4"""
            )
        )


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _total(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, nullable=False, server_default="0")


def _partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    op.create_index(name, table, columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))
