"""What of a turn is no longer to be quoted, because its user has had it forgotten."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("turns", sa.Column("forgotten", sa.Text))
