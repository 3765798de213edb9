"""Sweeps, and the runs that are their trials."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    """Adds the columns."""
    op.add_column("runs", sa.Column("sweep", sa.JSON))
    op.add_column("runs", sa.Column("trial_of", sa.String))
    op.create_index("ix_runs_trial_of", "runs", ["trial_of"])
