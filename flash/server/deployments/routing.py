"""Finds where a request for a model is answered, and wakes the model if it is asleep."""

from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import bindparam, select, update
from sqlalchemy.orm import Session

from flash.core.deployments import DeploymentState as State
from flash.core.errors import ConflictError, NotFoundError, OverBudgetError, UnavailableError
from flash.core.ids import CheckpointRef, is_checkpoint_ref
from flash.core.states import Reason, RunState
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import DeploymentRow, lock_deployments
from flash.server.db.tables.runs import LIVE, AttemptRow, CheckpointRow, RunRow
from flash.server.deployments import hosts
from flash.server.deployments.views import listed

# After its host has failed, a model is not woken for this long: each try may be paid for.
COOLING = timedelta(seconds=60)
# A waiting request counts as a use this often.
_STILL_WAITING = timedelta(seconds=30)

_AWAKE = (
    select(DeploymentRow.id, AttemptRow.id, AttemptRow.replica_url)
    .join(AttemptRow, AttemptRow.id == DeploymentRow.loaded_by)
    .where(DeploymentRow.org == bindparam("org"), DeploymentRow.state == State.READY)
    .where(LIVE, AttemptRow.stop_asked_at.is_(None))
)
_BY_NAME = _AWAKE.where(DeploymentRow.name == bindparam("model"))


class Target(NamedTuple):
    deployment: str
    attempt: int
    replica_url: str | None
    """Of the replica that its worker has dialled."""


def find_target(plane: ControlPlane, org: str, model: str) -> Target | None:
    """None while it is on its way."""
    with plane.reads.begin() as session:
        if found := session.execute(_BY_NAME, {"org": org, "model": model}).first():
            return Target(*found)
        row = named_by(session, org, model)
        if found := session.execute(_AWAKE.where(DeploymentRow.id == row.id), {"org": org}).first():
            return Target(*found)
        if row.state.is_pending or (hosts.is_up(row) and plane.clock() - row.used_at < _STILL_WAITING):
            return None
    with plane.sessions.begin() as session:
        lock_deployments(session, org)
        if (row := named_by(session, org, model)).state is State.READY:
            _wake(session, plane, row)
    return None


def named_by(session: Session, org: str, model: str) -> DeploymentRow:
    """By a name, a deployment's id, or a checkpoint that is deployed under any name."""
    rows = listed(session, org, (DeploymentRow.name == model) | (DeploymentRow.id == model))
    if not rows and is_checkpoint_ref(model):
        wanted = CheckpointRef.parse(model)
        rows = [row for row in listed(session, org, DeploymentRow.run_id == wanted.run) if _is(session, row, wanted)]
    if not rows:
        raise NotFoundError(f"the model `{model}` is not deployed; `flash models deployments` lists what is")
    row = min(rows, key=lambda one: (one.state is not State.READY, one.state is State.FAILED))
    if row.state is State.FAILED:
        raise ConflictError(f"the deployment of `{model}` has failed: {row.message}")
    return row


def note_link(plane: ControlPlane, attempt: int, replica_url: str) -> None:
    with plane.sessions.begin() as session:
        session.execute(update(AttemptRow).where(AttemptRow.id == attempt).values(replica_url=replica_url))


def _is(session: Session, row: DeploymentRow, wanted: CheckpointRef) -> bool:
    if wanted.best:
        return (session.get_one(RunRow, row.run_id).best or {}).get("step") == row.step
    is_final = not wanted.final or session.get_one(CheckpointRow, (row.run_id, row.step)).final
    return is_final and wanted.step in (None, row.step)


def _wake(session: Session, plane: ControlPlane, row: DeploymentRow) -> None:
    host = row.host
    now = plane.clock()
    if host and host.state is RunState.FAILED and host.ended_at and timedelta(0) <= now - host.ended_at < COOLING:
        error = OverBudgetError if host.reason is Reason.OVER_BUDGET else UnavailableError
        raise error(f"`{row.name}` has no machine: {host.message} (`flash runs log {host.id}` has more)")
    hosts.place(session, row, now)
