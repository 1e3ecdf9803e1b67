"""What was incomplete or a guess when a file was read, and the pictures of a PDF's scanned pages."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("files", sa.Column("caveats", sa.Text))
    op.create_table(
        "scans",
        sa.Column("file_id", sa.Text, nullable=False),
        sa.Column("page", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("url", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("file_id", "page", name="scans_pkey"),
        sa.ForeignKeyConstraint(["file_id"], ["files.id"], name="scans_file_id_fkey", ondelete="CASCADE"),
    )
