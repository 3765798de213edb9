"""Takes what a host's worker says that it serves, and tells it what it should."""

from sqlalchemy import or_, select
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


def take_stock(plane: ControlPlane, worker: WorkerIdentity, stock: ServingHeartbeat) -> list[Adapter]:
    with plane.sessions.begin() as session:
        lock_deployments(session, worker.org)
        attempt = require_host(attempt_of(session, worker))
        now = plane.clock()
        is_new = stock.number > attempt.stock_number
        attempt.stock_number = max(stock.number, attempt.stock_number)
        named = DeploymentRow.id.in_(stock.served) & (DeploymentRow.base == attempt.run.serves)
        here = DeploymentRow.placed & (DeploymentRow.host_id == worker.run)
        for row in session.scalars(
            select(DeploymentRow).where(DeploymentRow.org == worker.org, or_(here, named))
        ).all():
            if is_new and (served := stock.served.get(row.id)):
                row.used_at = now
                row.requests = row.requests + served.requests
                row.prompt_tokens += served.prompt_tokens
                row.completion_tokens += served.completion_tokens
            if not (row.placed and row.host_id == worker.run) or attempt.stop_asked_at:
                continue
            if row.id in stock.faults:
                row.end(State.FAILED, stock.faults[row.id][:LONGEST_MESSAGE])
            elif row.id in stock.loaded and row.loaded_by != attempt.id:
                row.loaded_by = attempt.id
                row.used_at = now
                row.message = stock.loaded[row.id][:LONGEST_MESSAGE]
                _make_ready(session, row, attempt)
            elif row.state is State.QUEUED:
                row.state = State.SMOKE_TESTING
        return wanted_by(session, worker)


def wanted_by(session: Session, worker: WorkerIdentity) -> list[Adapter]:
    adapters = []
    for row in session.scalars(select(DeploymentRow).where(DeploymentRow.placed, DeploymentRow.host_id == worker.run)):
        spec = row.run.spec
        checkpoint = view_checkpoint(session.get_one(CheckpointRow, (row.run_id, row.step)))
        manner = {key: spec.get("train", {}).get(key) for key in ("stop_sequences", "structured_outputs")}
        manner = {key: value for key, value in manner.items() if value} | {"thinking": bool(spec.get("thinking"))}
        manner["system"] = spec.get("environment", {}).get("system")
        adapters.append(Adapter(id=row.id, checkpoint=checkpoint, today=row.run.created_at.date(), **manner))
    return adapters


def require_host(attempt: AttemptRow) -> AttemptRow:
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
