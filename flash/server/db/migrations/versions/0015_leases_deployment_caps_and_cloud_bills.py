"""Runs that end with their follower, deployments' cost caps, and machines' bills as their clouds give them."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    """Adds the columns. Deployments that exist get no cap, and are counted from their present host's start."""
    op.add_column("runs", sa.Column("followed_at", sa.DateTime(timezone=True)))
    op.create_index("ix_runs_followed_at", "runs", ["followed_at"])
    op.add_column("runs", sa.Column("apportioned_usd", sa.Double, nullable=False, server_default="0"))
    op.add_column("deployments", sa.Column("max_cost_usd", sa.Double, nullable=False, server_default="0"))
    op.add_column("deployments", sa.Column("cost_usd", sa.Double, nullable=False, server_default="0"))
    op.add_column("machines", sa.Column("billing_checks", sa.Integer, nullable=False, server_default="0"))
    op.add_column("machines", sa.Column("is_reconciled", sa.Boolean, nullable=False, server_default=sa.false()))
