"""What each turn's prompt left out, and the tokens that were written to a server's cache."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("turns", sa.Column("cache_write_tokens", sa.Integer, nullable=False, server_default="0"))
    op.add_column("turns", sa.Column("omitted", sa.Text))
    op.add_column("ledger", sa.Column("cache_write_tokens", sa.BigInteger, nullable=False, server_default="0"))
