"""Runs, with their attempts, machines, checkpoints, steps and logs."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TIME = sa.DateTime(timezone=True)
WORD = sa.String(32)


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("package", sa.String, nullable=False),
        sa.Column("device", sa.String),
        sa.Column("state", WORD, nullable=False, index=True),
        sa.Column("reason", WORD),
        sa.Column("message", sa.String),
        sa.Column("retries", sa.Integer, nullable=False),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("steps", sa.Integer),
        sa.Column("progress", sa.JSON),
        sa.Column("latest_metrics", sa.JSON),
        sa.Column("verdict", sa.JSON),
        sa.Column("verdict_files", sa.JSON, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("ended_at", TIME),
    )
    op.create_table(
        "attempts",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("token_hash", sa.String, nullable=False, unique=True),
        sa.Column("state", WORD, nullable=False, index=True),
        sa.Column("reason", WORD),
        sa.Column("message", sa.String),
        sa.Column("from_step", sa.Integer, nullable=False),
        sa.Column("events_received", sa.Integer, nullable=False),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("heard_at", TIME, nullable=False),
        sa.Column("stop_asked_at", TIME),
        sa.Column("ended_at", TIME),
        sa.UniqueConstraint("run_id", "number"),
    )
    op.create_table(
        "machines",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("attempt_id", sa.Integer, sa.ForeignKey("attempts.id"), nullable=False, index=True),
        sa.Column("provider", sa.String, nullable=False),
        sa.Column("hourly_usd", sa.Double, nullable=False),
        sa.Column("state", WORD, nullable=False, index=True),
        sa.Column("reason", WORD),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("ended_at", TIME),
    )
    op.create_table(
        "checkpoints",
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("final", sa.Boolean, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
    )
    op.create_table(
        "steps",
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("metrics", sa.JSON, nullable=False),
    )
    op.create_table(
        "logs",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), nullable=False),
        sa.Column("time", TIME, nullable=False),
        sa.Column("level", sa.String, nullable=False),
        sa.Column("text", sa.String, nullable=False),
    )
    op.create_index("ix_logs_run_id", "logs", ["run_id", "id"])
