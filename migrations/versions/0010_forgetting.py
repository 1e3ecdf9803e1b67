"""Whether a turn holds something that its user has asked to have forgotten."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("turns", sa.Column("forgotten", sa.Boolean, nullable=False, server_default=sa.false()))
