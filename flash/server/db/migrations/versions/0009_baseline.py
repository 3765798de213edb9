"""The schema of the first release, with this control plane's id and the operators' organisation."""

import secrets
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = None

TIME = sa.DateTime(timezone=True)
WORD = sa.String(32)


def upgrade() -> None:
    """Creates every table."""
    plane = op.create_table(
        "plane",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("lease", sa.String),
        sa.Column("sealed_id", sa.String),
    )
    op.bulk_insert(plane, [{"id": secrets.token_hex(5)}])
    orgs = op.create_table(
        "orgs",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("monthly_budget_usd", sa.Double),
        sa.Column("max_gpus", sa.Integer),
        sa.Column("served_at", TIME),
        sa.Column("created_at", TIME, nullable=False),
    )
    op.bulk_insert(orgs, [{"name": "default", "created_at": datetime.now(UTC)}])
    op.create_table(
        "keys",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("org", sa.String, sa.ForeignKey("orgs.name"), nullable=False, index=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("scope", WORD, nullable=False),
        sa.Column("token_hash", sa.String, nullable=False, unique=True),
        sa.Column("ends_with", sa.String, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("revoked_at", TIME),
    )
    op.create_table(
        "projects",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("org", sa.String, sa.ForeignKey("orgs.name"), nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("description", sa.String, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.UniqueConstraint("org", "name"),
    )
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
        sa.Column("providers", sa.JSON, nullable=False, server_default='["local"]'),
        sa.Column("profile", sa.JSON),
        sa.Column("hf_token", sa.String),
        sa.Column("waiting", sa.String),
        sa.Column("out_of_memory", sa.JSON, nullable=False, server_default="[]"),
        sa.Column("resumed_at", TIME),
        sa.Column("allowance", sa.JSON, nullable=False, server_default="{}"),
        sa.Column("counted_from", sa.Integer, nullable=False, server_default="1"),
        sa.Column("org", sa.String, nullable=False, server_default="default"),
        sa.Column("project", sa.String),
        sa.Column("folders", sa.JSON, nullable=False, server_default="{}"),
        sa.Column("idempotency_key", sa.String),
        sa.Column("request_digest", sa.String),
        sa.Column("deleted_at", TIME),
        sa.Column("serves", sa.String),
        sa.Column("warnings", sa.JSON, nullable=False, server_default="[]"),
        sa.Column("best", sa.JSON),
        sa.Column("wandb_url", sa.String),
        sa.Index("ix_runs_org", "org", "created_at", "id"),
        sa.Index("ix_runs_project", "org", "project", "created_at", "id"),
        sa.Index("ix_runs_idempotency_key", "idempotency_key", "org", unique=True),
    )
    op.create_table(
        "secrets",
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("value", sa.String, nullable=False),
    )
    op.create_table(
        "sources",
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("source", sa.String, primary_key=True, index=True),
        sa.Column("step", sa.Integer, primary_key=True),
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
        sa.Column("cap", WORD),
        sa.Column("check_at", TIME),
        sa.Column("log_bytes", sa.Double, nullable=False, server_default="0"),
        sa.Column("teacher_usd", sa.Double, nullable=False, server_default="0"),
        sa.Column("replica_url", sa.String),
        sa.Column("stock_number", sa.Integer, nullable=False, server_default="0"),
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
        sa.Column("placement", sa.JSON),
        sa.Column("billing_seconds", sa.Integer, nullable=False, server_default="1"),
        sa.Column("missing_since", TIME),
        sa.Column("problem", sa.String),
        sa.Column("org", sa.String, nullable=False, server_default="default"),
        sa.Column("cards", sa.Integer, nullable=False, server_default="1"),
        sa.Column("cost_usd", sa.Double),
        sa.Column("build", sa.String),
        sa.Column("kept_until", TIME),
        sa.Column("next_token_hash", sa.String, index=True),
        sa.Column("polled_at", TIME),
        sa.Index("ix_machines_ended_at", "ended_at", "org"),
    )
    op.create_table(
        "charges",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("machine_name", sa.String, sa.ForeignKey("machines.name"), nullable=False, index=True),
        sa.Column("instance", sa.String),
        sa.Column("hourly_usd", sa.Double, nullable=False),
        sa.Column("began_at", TIME, nullable=False),
        sa.Column("ended_at", TIME),
    )
    op.create_table(
        "checkpoints",
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("final", sa.Boolean, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("superseded_at", TIME, index=True),
        sa.Column("pruned", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    op.create_table(
        "steps",
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("metrics", sa.JSON, nullable=False),
    )
    op.create_table(
        "logs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), nullable=False),
        sa.Column("time", TIME, nullable=False),
        sa.Column("level", sa.String, nullable=False),
        sa.Column("text", sa.String, nullable=False),
        sa.Column("kind", sa.String, nullable=False, server_default="log"),
        sa.Column("data", sa.JSON),
        sa.Index("ix_logs_run_id", "run_id", "id"),
    )
    op.create_table(
        "environments",
        sa.Column("name", sa.String, nullable=False),
        sa.Column("digest", sa.String, nullable=False),
        sa.Column("archive", sa.String, nullable=False),
        sa.Column("entry", sa.String, nullable=False),
        sa.Column("file_count", sa.Integer, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("project", sa.String),
        sa.Column("pushed_at", TIME, nullable=False),
        sa.Column("org", sa.String, nullable=False, server_default="default"),
        sa.PrimaryKeyConstraint("org", "name", "digest"),
    )
    op.create_table(
        "artifacts",
        sa.Column("digest", sa.String, primary_key=True),
        sa.Column("check_at", TIME, index=True),
    )
    op.create_table(
        "holds",
        sa.Column("digest", sa.String, sa.ForeignKey("artifacts.digest"), primary_key=True),
        sa.Column("org", sa.String, primary_key=True),
        sa.Column("holder", sa.String, primary_key=True, index=True),
        sa.Column("expires_at", TIME),
    )
    op.create_table(
        "deployments",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("org", sa.String, nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), nullable=False, index=True),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("state", WORD, nullable=False),
        sa.Column("message", sa.String),
        sa.Column("base", sa.String, nullable=False),
        sa.Column("host_spec", sa.JSON, nullable=False),
        sa.Column("providers", sa.JSON, nullable=False),
        sa.Column("device", sa.String),
        sa.Column("hf_token", sa.String),
        sa.Column("idle_seconds", sa.Double, nullable=False),
        sa.Column("host_id", sa.String, sa.ForeignKey("runs.id"), index=True),
        sa.Column("placed", sa.Boolean, nullable=False, index=True),
        sa.Column("loaded_by", sa.Integer),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("completion_tokens", sa.BigInteger, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("used_at", TIME, nullable=False),
        sa.Index("ix_deployments_name", "org", "name", "state"),
    )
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
        sa.Column("joined_at", TIME, nullable=False),
        sa.Column("heard_at", TIME, nullable=False),
        sa.Column("silent_seconds", sa.Double, nullable=False),
        sa.Column("counted_at", TIME, nullable=False),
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
        sa.Column("created_at", TIME, nullable=False),
    )
