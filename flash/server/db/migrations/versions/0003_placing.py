"""Placements, caps and the ledger, and the id that marks this plane's machines."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    plane = op.create_table("plane", sa.Column("id", sa.String, primary_key=True))
    op.bulk_insert(plane, [{"id": secrets.token_hex(5)}])
    added: dict[str, list[sa.Column]] = {
        "runs": [
            sa.Column("providers", sa.JSON, nullable=False, server_default='["local"]'),
            sa.Column("profile", sa.JSON),
            sa.Column("hf_token", sa.String),
            sa.Column("waiting", sa.String),
            sa.Column("out_of_memory", sa.JSON, nullable=False, server_default="[]"),
            sa.Column("resumed_at", TIME),
            sa.Column("allowance", sa.JSON, nullable=False, server_default="{}"),
            sa.Column("counted_from", sa.Integer, nullable=False, server_default="1"),
        ],
        "attempts": [sa.Column("cap", sa.String(32))],
        "machines": [
            sa.Column("placement", sa.JSON),
            sa.Column("billing_seconds", sa.Integer, nullable=False, server_default="1"),
            sa.Column("missing_since", TIME),
            sa.Column("problem", sa.String),
        ],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)
    op.create_table(
        "charges",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("machine_name", sa.String, sa.ForeignKey("machines.name"), nullable=False, index=True),
        sa.Column("instance", sa.String),
        sa.Column("hourly_usd", sa.Double, nullable=False),
        sa.Column("began_at", TIME, nullable=False),
        sa.Column("ended_at", TIME),
    )
    op.execute(
        "INSERT INTO charges (machine_name, hourly_usd, began_at, ended_at) "
        "SELECT name, hourly_usd, created_at, ended_at FROM machines"
    )
