"""Finds deployments, and shows them."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from flash.core.deployments import Deployment, ServedModel
from flash.core.deployments import DeploymentState as State
from flash.core.errors import NotFoundError
from flash.core.states import AttemptState
from flash.server.deploying.hosts import is_up
from flash.server.deploying.tables import LISTED, DeploymentRow


def listed(session: Session, org: str, which: ColumnElement[bool]) -> Sequence[DeploymentRow]:
    """Newest first, and so a name's pending or failed row before the one that is ready."""
    order = DeploymentRow.created_at.desc(), DeploymentRow.state == State.READY
    return session.scalars(select(DeploymentRow).where(DeploymentRow.org == org, LISTED, which).order_by(*order)).all()


def by_name(session: Session, org: str, name: str) -> Sequence[DeploymentRow]:
    """Or by id."""
    if rows := listed(session, org, (DeploymentRow.name == name) | (DeploymentRow.id == name)):
        return rows
    raise NotFoundError(f"`{name[:200]}` is not deployed; `flash models deployments` lists what is")


def by_run(session: Session, org: str, run_id: str) -> Sequence[DeploymentRow]:
    if rows := listed(session, org, DeploymentRow.run_id == run_id):
        return rows
    raise NotFoundError(f"{run_id} is not deployed; `flash models deploy {run_id}` deploys it")


def view_deployment(row: DeploymentRow, url: str) -> Deployment:
    host = row.host if is_up(row) else None
    attempt = next((one for one in host.attempts[-1:] if one.state is not AttemptState.ENDED), None) if host else None
    is_awake, message = bool(attempt and attempt.id == row.loaded_by), row.message
    if host and not is_awake:
        phase = (host.progress or {}).get("phase", "starting its machine") if attempt else "waiting for a machine"
        message = "loading the adapter" if phase == "serving" else ": ".join(filter(None, [phase, host.waiting]))
    stored = ("id", "state", "idle_seconds", "requests", "prompt_tokens", "completion_tokens", "created_at", "used_at")
    return Deployment(
        model=row.name,
        url=url,
        awake=is_awake,
        message=message,
        checkpoint=row.checkpoint,
        base=row.host_spec["model"],
        package=row.run.package,
        host=row.host_id,
        hourly_usd=attempt.machine.hourly_usd if attempt else 0,
        **{name: getattr(row, name) for name in stored},
    )


def view_model(row: DeploymentRow) -> ServedModel:
    facts = {"owned_by": row.org, "root": row.checkpoint, "parent": row.host_spec["model"]}
    return ServedModel(id=row.name, created=int(row.created_at.timestamp()), **facts)
