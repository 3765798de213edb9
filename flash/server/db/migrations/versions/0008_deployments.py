"""Checkpoints are deployed under names, and a run may be the host that serves them."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("runs", sa.Column("serves", sa.String))
    op.add_column("attempts", sa.Column("replica_url", sa.String))
    op.add_column("attempts", sa.Column("stock_number", sa.Integer, nullable=False, server_default="0"))
    op.create_table(
        "deployments",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("org", sa.String, nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id", name="fk_deployments_run_id"), nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("message", sa.String),
        sa.Column("base", sa.String, nullable=False),
        sa.Column("host_spec", sa.JSON, nullable=False),
        sa.Column("providers", sa.JSON, nullable=False),
        sa.Column("device", sa.String),
        sa.Column("hf_token", sa.String),
        sa.Column("idle_seconds", sa.Double, nullable=False),
        sa.Column("host_id", sa.String, sa.ForeignKey("runs.id", name="fk_deployments_host_id")),
        sa.Column("placed", sa.Boolean, nullable=False),
        sa.Column("loaded_by", sa.Integer),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("completion_tokens", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("used_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_index("ix_deployments_name", "deployments", ["org", "name", "state"])
    for column in ("run_id", "host_id", "placed"):
        op.create_index(f"ix_deployments_{column}", "deployments", [column])
