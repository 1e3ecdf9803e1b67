"""Knowledge collections."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "collections",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("name", name="collections_pkey"),
    )
    op.create_table(
        "articles",
        sa.Column("key", sa.BigInteger, nullable=False, autoincrement=False),
        sa.Column("collection", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("is_published", sa.Boolean, nullable=False),
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("url", sa.Text),
        sa.Column("warnings", sa.Text, nullable=False),
        sa.Column("file_stamp", sa.Text),
        sa.Column("file_digest", sa.Text),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("passages", sa.LargeBinary, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("key", name="articles_pkey"),
    )
    op.create_index("articles_by_id", "articles", ["collection", "id"])
    op.create_table(
        "chunks",
        sa.Column("article_key", sa.BigInteger, nullable=False),
        sa.Column("number", sa.Integer, nullable=False, autoincrement=False),
        sa.Column("page", sa.Integer),
        sa.Column("text", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("article_key", "number", name="chunks_pkey"),
        _belongs_to_article("chunks"),
    )
    op.create_table(
        "article_vectors",
        sa.Column("article_key", sa.BigInteger, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("article_key", "model", name="article_vectors_pkey"),
        _belongs_to_article("article_vectors"),
    )


def _belongs_to_article(table: str) -> sa.ForeignKeyConstraint:
    name = f"{table}_article_key_fkey"
    return sa.ForeignKeyConstraint(["article_key"], ["articles.key"], name=name, ondelete="CASCADE")
