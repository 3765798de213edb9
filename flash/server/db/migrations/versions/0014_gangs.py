"""Runs on several machines."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    """Adds the columns."""
    op.add_column("attempts", sa.Column("gang", sa.JSON))
    op.add_column("pool_members", sa.Column("gang_address", sa.String))
