"""Finds deployments, and shows them."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session, object_session

from flash.core.deployments import Deployment, ServedModel, Status
from flash.core.deployments import DeploymentState as State
from flash.core.errors import NotFoundError
from flash.core.states import AttemptState, RunState
from flash.server.db.tables.deployments import LISTED, DeploymentRow
from flash.server.deployments.hosts import is_up


def listed(session: Session, org: str, which: ColumnElement[bool]) -> Sequence[DeploymentRow]:
    """Those that are not undeployed. Newest first, so a name's pending or failed row before its ready one."""
    order = DeploymentRow.created_at.desc(), DeploymentRow.state == State.READY
    return session.scalars(select(DeploymentRow).where(DeploymentRow.org == org, LISTED, which).order_by(*order)).all()


def by_name(session: Session, org: str, name: str) -> Sequence[DeploymentRow]:
    """The deployments with that name, or that id."""
    if rows := listed(session, org, (DeploymentRow.name == name) | (DeploymentRow.id == name)):
        return rows
    raise NotFoundError(f"`{name[:200]}` is not deployed; `flash models deployments` lists what is")


def by_run(session: Session, org: str, run_id: str) -> Sequence[DeploymentRow]:
    """The run's deployments, of which it must have one."""
    if rows := listed(session, org, DeploymentRow.run_id == run_id):
        return rows
    raise NotFoundError(f"{run_id} is not deployed; `flash models deploy {run_id}` deploys it")


def view_deployment(row: DeploymentRow, url: str) -> Deployment:
    """A deployment as the API shows it."""
    host = row.host if is_up(row) else None
    attempt = next((one for one in host.attempts[-1:] if one.state is not AttemptState.ENDED), None) if host else None
    is_awake = bool(attempt and attempt.id == row.loaded_by)
    status = _status(row, is_awake)
    message = _why_asleep(row) if status == "asleep" else row.message
    hourly_usd = attempt.machine.hourly_usd if attempt else 0
    sharers = _sharers(row) if attempt else []
    if host and not is_awake:
        phase = (host.progress or {}).get("phase", "starting its machine") if attempt else "waiting for a machine"
        message = "loading the adapter" if phase == "serving" else ": ".join(filter(None, [phase, host.waiting]))
    stored = ("id", "state", "idle_seconds", "requests", "prompt_tokens", "completion_tokens", "created_at", "used_at")
    return Deployment(
        model=row.name,
        url=url,
        awake=is_awake,
        status=status,
        message=message,
        checkpoint=row.checkpoint,
        base=row.host_spec["model"],
        package=row.run.package,
        host=row.host_id,
        hourly_usd=hourly_usd,
        hourly_share_usd=_share(hourly_usd, sharers.index(row.id), len(sharers)) if row.id in sharers else 0,
        sharing=len(sharers),
        cost_usd=row.cost_usd,
        max_cost_usd=row.max_cost_usd,
        **{name: getattr(row, name) for name in stored},
    )


def view_model(row: DeploymentRow) -> ServedModel:
    """A deployment as OpenAI's API shows a model."""
    facts = {"owned_by": row.org, "root": row.checkpoint, "parent": row.host_spec["model"]}
    return ServedModel(id=row.name, created=int(row.created_at.timestamp()), **facts)


def _status(row: DeploymentRow, is_awake: bool) -> Status:
    if row.state.is_pending:
        return "starting"
    if row.state is not State.READY:
        return "failed" if row.state is State.FAILED else "undeployed"
    if is_awake:
        return "awake"
    return "waking" if is_up(row) else "asleep"


def _why_asleep(row: DeploymentRow) -> str:
    if row.host and row.host.state is RunState.FAILED:
        return f"its host {row.host.id} failed: {row.host.message or row.host.reason}. The next request tries again"
    return "it wakes on a request"


def _sharers(row: DeploymentRow) -> Sequence[str]:
    """The ids of all that are on its host. They are read once for a whole list."""
    session = object_session(row)
    assert session
    known = session.info.setdefault("sharers", {})
    if row.host_id not in known:
        placed = select(DeploymentRow.id).where(DeploymentRow.placed, DeploymentRow.host_id == row.host_id)
        known[row.host_id] = session.scalars(placed.order_by(DeploymentRow.id)).all()
    return known[row.host_id]


def _share(usd: float, place: int, among: int) -> float:
    """Rounded as prices are shown, so that the shares also add up as a user reads them."""
    digits = 2 if usd / among >= 0.01 else 4
    before = round(usd * place / among, digits)
    through = usd if place == among - 1 else round(usd * (place + 1) / among, digits)
    return round(through - before, 9)
