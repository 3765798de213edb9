"""The pool's members, and the workers on them."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "pool_members",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("identity", sa.String, nullable=False),
        sa.Column("token_hash", sa.String, nullable=False, unique=True),
        sa.Column("version", sa.String, nullable=False),
        sa.Column("card_list", sa.JSON, nullable=False),
        sa.Column("memory_gib", sa.Double, nullable=False),
        sa.Column("cpu_runs", sa.Integer, nullable=False),
        sa.Column("hourly_usd", sa.Double, nullable=False),
        sa.Column("last_poll", sa.Integer, nullable=False),
        sa.Column("joined_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("heard_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("silent_seconds", sa.Double, nullable=False),
        sa.Column("counted_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "pool_machines",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("member", sa.String, nullable=False, index=True),
        sa.Column("cards", sa.JSON, nullable=False),
        sa.Column("hourly_usd", sa.Double, nullable=False),
        sa.Column("variables", sa.JSON),
        sa.Column("failure", sa.String),
        sa.Column("ending", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    )
