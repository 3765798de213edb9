"""A serving job's heartbeat: its worker says which adapters it has loaded, and is told which it should have."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.deployments import Adapter, ServingHeartbeat
from flash.core.deployments import DeploymentState as State
from flash.core.errors import ConflictError
from flash.core.wire import JobKind
from flash.server.accounts.worker_tokens import WorkerIdentity, attempt_of
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import DeploymentRow, lock_deployments
from flash.server.db.tables.runs import AttemptRow, CheckpointRow
from flash.server.runs import history
from flash.server.runs.views import view_checkpoint

LONGEST_MESSAGE = 2000


def apply_heartbeat(plane: ControlPlane, worker: WorkerIdentity, heartbeat: ServingHeartbeat) -> list[Adapter]:
    """Records what the host has loaded and served. Returns the adapters that it should have."""
    with plane.sessions.begin() as session:
        lock_deployments(session, worker.org)
        attempt = require_host(attempt_of(session, worker))
        now = plane.clock()
        is_new = heartbeat.number > attempt.stock_number
        attempt.stock_number = max(heartbeat.number, attempt.stock_number)
        named = DeploymentRow.id.in_(heartbeat.served) & (DeploymentRow.base == attempt.run.serves)
        here = DeploymentRow.placed & (DeploymentRow.host_id == worker.run)
        own = select(DeploymentRow).where(DeploymentRow.org == worker.org, here | named)
        for row in session.scalars(own).all():
            served = heartbeat.served.get(row.id)
            if is_new and served:
                row.used_at = now
                row.requests += served.requests
                row.prompt_tokens += served.prompt_tokens
                row.completion_tokens += served.completion_tokens
            if not (row.placed and row.host_id == worker.run) or attempt.stop_asked_at:
                continue
            if row.id in heartbeat.faults:
                row.end(State.FAILED, heartbeat.faults[row.id][:LONGEST_MESSAGE])
            elif row.id in heartbeat.loaded and row.loaded_by != attempt.id:
                row.loaded_by = attempt.id
                row.used_at = now
                row.message = heartbeat.loaded[row.id][:LONGEST_MESSAGE]
                _make_ready(session, row, attempt)
            elif row.state is State.QUEUED:
                row.state = State.SMOKE_TESTING
        return desired_adapters(session, worker)


def desired_adapters(session: Session, worker: WorkerIdentity) -> list[Adapter]:
    """The adapters of the deployments that are placed on the worker's host."""
    adapters = []
    for row in session.scalars(select(DeploymentRow).where(DeploymentRow.placed, DeploymentRow.host_id == worker.run)):
        spec = row.run.spec
        train = spec.get("train", {})
        adapter = Adapter(
            id=row.id,
            checkpoint=view_checkpoint(session.get_one(CheckpointRow, (row.run_id, row.step))),
            thinking=bool(spec.get("thinking")),
            today=row.run.created_at.date(),
            system=spec.get("environment", {}).get("system"),
            stop_sequences=train.get("stop_sequences") or [],
            structured_outputs=train.get("structured_outputs") or None,
        )
        adapters.append(adapter)
    return adapters


def require_host(attempt: AttemptRow) -> AttemptRow:
    """The attempt, if it is a serving job's."""
    if attempt.run.kind is not JobKind.SERVING:
        raise ConflictError("this attempt trains, and serves nothing")
    return attempt


def _make_ready(session: Session, row: DeploymentRow, attempt: AttemptRow) -> None:
    """The name moves in one transaction, so a request finds the one checkpoint or the other."""
    if row.state is State.READY:
        return
    same_name = select(DeploymentRow).where(DeploymentRow.org == row.org, DeploymentRow.name == row.name)
    for earlier in session.scalars(same_name.where(DeploymentRow.state.in_([State.READY, State.FAILED]))).all():
        earlier.end(State.UNDEPLOYED, f"{row.checkpoint} was deployed in its place")
    row.state = State.READY
    history.log(session, attempt.run, "info", f"`{row.name}` is {row.checkpoint}")
