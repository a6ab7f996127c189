"""Create the table of entries."""

import sqlalchemy as sql
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    texts = ("time", "actor", "kind", "subject", "body", "previous", "digest")
    op.create_table(
        "entries",
        sql.Column("number", sql.Integer, primary_key=True, autoincrement=False),
        *(sql.Column(name, sql.Text, nullable=False) for name in texts),
        sql.Index("entries_by_kind", "kind", "subject"),
    )
