"""Organisations, keys and projects; holds on artifacts; events; encrypted secrets; the replicas' lease."""

import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

TIME = sa.DateTime(timezone=True)
ORG = "default"


def upgrade() -> None:
    _add_columns()
    _add_accounts()
    _add_holds()
    _fill_runs()
    _mark_secrets()


def _org() -> sa.Column:
    return sa.Column("org", sa.String, nullable=False, server_default=ORG)


def _rows(table: str, **columns: Any) -> sa.Result:
    query = sa.select(sa.table(table, *(sa.column(name, kind) for name, kind in columns.items())))
    return op.get_bind().execute(query)


def _add_columns() -> None:
    added: dict[str, list[sa.Column]] = {
        "plane": [sa.Column("lease", sa.String), sa.Column("sealed_id", sa.String)],
        "runs": [
            _org(),
            sa.Column("project", sa.String),
            sa.Column("folders", sa.JSON, nullable=False, server_default="{}"),
            sa.Column("idempotency_key", sa.String),
            sa.Column("request_digest", sa.String),
            sa.Column("deleted_at", TIME),
        ],
        "attempts": [
            sa.Column("check_at", TIME),
            sa.Column("log_bytes", sa.Double, nullable=False, server_default="0"),
        ],
        "machines": [
            _org(),
            sa.Column("cards", sa.Integer, nullable=False, server_default="1"),
            sa.Column("cost_usd", sa.Double),
        ],
        "checkpoints": [
            sa.Column("superseded_at", TIME),
            sa.Column("pruned", sa.Boolean, nullable=False, server_default=sa.false()),
        ],
        "logs": [sa.Column("kind", sa.String, nullable=False, server_default="log"), sa.Column("data", sa.JSON)],
    }
    for table, columns in added.items():
        for column in columns:
            op.add_column(table, column)
    op.create_index("ix_runs_org", "runs", ["org", "created_at", "id"])
    op.create_index("ix_runs_project", "runs", ["org", "project", "created_at", "id"])
    op.create_index("ix_runs_idempotency_key", "runs", ["idempotency_key", "org"], unique=True)
    op.create_index("ix_machines_ended_at", "machines", ["ended_at", "org"])
    op.create_index("ix_checkpoints_superseded_at", "checkpoints", ["superseded_at"])
    if op.get_bind().dialect.name != "sqlite":  # Whose integers have 64 bits anyway.
        op.alter_column("logs", "id", type_=sa.BigInteger)
        op.execute("ALTER SEQUENCE logs_id_seq AS bigint")
    with op.batch_alter_table("environments") as environments:
        environments.add_column(_org())
        environments.drop_constraint("pk_environments", type_="primary")
        environments.create_primary_key("pk_environments", ["org", "name", "digest"])
    op.create_table(
        "sources",
        sa.Column("run_id", sa.String, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("source", sa.String, primary_key=True, index=True),
        sa.Column("step", sa.Integer, primary_key=True),
    )


def _add_accounts() -> None:
    orgs = op.create_table(
        "orgs",
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("monthly_budget_usd", sa.Double),
        sa.Column("max_gpus", sa.Integer),
        sa.Column("served_at", TIME),
        sa.Column("created_at", TIME, nullable=False),
    )
    op.bulk_insert(orgs, [{"name": ORG, "created_at": datetime.now(UTC)}])
    op.create_table(
        "keys",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("org", sa.String, sa.ForeignKey("orgs.name"), nullable=False, index=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("scope", sa.String(32), nullable=False),
        sa.Column("token_hash", sa.String, nullable=False, unique=True),
        sa.Column("ends_with", sa.String, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("revoked_at", TIME),
    )
    projects = op.create_table(
        "projects",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("org", sa.String, sa.ForeignKey("orgs.name"), nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("description", sa.String, nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.UniqueConstraint("org", "name"),
    )
    labels = {spec.get("project") for (spec,) in _rows("runs", spec=sa.JSON)}
    labels |= set(_rows("environments", project=sa.String).scalars())
    alike = {"org": ORG, "description": "", "created_at": datetime.now(UTC)}
    op.bulk_insert(projects, [{"id": str(uuid.uuid4()), "name": label, **alike} for label in labels if label])


def _add_holds() -> None:
    artifacts = op.create_table(
        "artifacts", sa.Column("digest", sa.String, primary_key=True), sa.Column("check_at", TIME, index=True)
    )
    holds = op.create_table(
        "holds",
        sa.Column("digest", sa.String, sa.ForeignKey("artifacts.digest"), primary_key=True),
        sa.Column("org", sa.String, primary_key=True),
        sa.Column("holder", sa.String, primary_key=True, index=True),
        sa.Column("expires_at", TIME),
    )
    held = set(_held())
    op.bulk_insert(artifacts, [{"digest": digest} for digest in {digest for _, digest in held}])
    rows = ({"digest": digest, "org": ORG, "holder": holder} for holder, digest in held)
    while batch := list(islice(rows, 10_000)):
        op.bulk_insert(holds, batch)


def _held() -> Iterator[tuple[str, str]]:
    for run, package, files in _rows("runs", id=sa.String, package=sa.String, verdict_files=sa.JSON):
        yield run, package
        yield from ((f"{run}/verdict", digest) for digest in files.values())
    for run, step, files in _rows("checkpoints", run_id=sa.String, step=sa.Integer, files=sa.JSON):
        yield from ((f"{run}/step-{step}", digest) for digest in files.values())
    for name, digest, archive in _rows("environments", name=sa.String, digest=sa.String, archive=sa.String):
        yield f"env/{name}@{digest}", archive


def _fill_runs() -> None:
    execute = op.get_bind().execute
    for run, spec in _rows("runs", id=sa.String, spec=sa.JSON).all():
        if project := spec.get("project"):
            execute(sa.text("UPDATE runs SET project = :project WHERE id = :run"), {"project": project, "run": run})
        for reference in {spec.get("train", {}).get(key) or "" for key in ("init_from_adapter", "teacher_model")}:
            source, _, step = reference.partition("/step-")
            if source.startswith("run-") and step.isdecimal():
                values = {"run": run, "source": source, "step": int(step)}
                execute(sa.text("INSERT INTO sources VALUES (:run, :source, :step)"), values)
    for name, placement in _rows("machines", name=sa.String, placement=sa.JSON).all():
        if placement and (cards := placement["offer"]["count"]) > 1:
            execute(sa.text("UPDATE machines SET cards = :cards WHERE name = :name"), {"cards": cards, "name": name})


def _mark_secrets() -> None:
    """A migration has no key. The plane encrypts what is so marked before it serves."""
    op.execute("UPDATE secrets SET value = 'plain:' || value")
    op.execute("UPDATE runs SET hf_token = 'plain:' || hf_token WHERE hf_token IS NOT NULL")
    table = sa.table("pool_machines", sa.column("name"), sa.column("variables", sa.JSON))
    for name, variables in _rows("pool_machines", name=sa.String, variables=sa.JSON).all():
        if variables:
            marked = {key: f"plain:{value}" for key, value in variables.items()}
            op.execute(table.update().where(table.c.name == name).values(variables=marked))
