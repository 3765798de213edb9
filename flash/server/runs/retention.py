"""Deletes runs, and prunes old checkpoints. Their files go when nothing else refers to them."""

from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Select, delete, exists, select
from sqlalchemy.orm import Session

from flash.core.audit_record import RECORD_FILE
from flash.core.errors import ConflictError
from flash.core.states import RunState, is_settled
from flash.core.wire import EPISODES_FILE, OPTIMIZER_FILE
from flash.server.artifacts import references
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import DEPLOYED, DeploymentRow
from flash.server.db.tables.runs import CheckpointRow, LogRow, PlaneRow, RunRow, SourceRow, StepRow, lock_run
from flash.server.runs import history
from flash.server.runs.trials import require_not_needed

ROWS_AT_ONCE = 500


def delete_run(session: Session, run: RunRow, now: datetime) -> None:
    """Deletes all but its attempts and machines, which are its bill. Its log and metrics go in `erase_history`."""
    if not run.state.ended:
        raise ConflictError(f"{run.id} is still {run.state}; cancel it first")
    if not is_settled(run.state, (attempt.state for attempt in run.attempts)):
        raise ConflictError(f"{run.id} is still saving its last step; try again in a minute")
    require_not_needed(session, run)
    if users := session.scalars(_needing(SourceRow.source == run.id).distinct().limit(10)).all():
        raise ConflictError(
            f"{run.id} is the start, the teacher or a model of {', '.join(users)}; finish or delete those first"
        )
    if names := session.scalars(select(DeploymentRow.name).where(DeploymentRow.run_id == run.id, DEPLOYED)).all():
        raise ConflictError(f"{run.id} is deployed as {', '.join(names[:10])}; undeploy it first")
    session.execute(delete(DeploymentRow).where(DeploymentRow.run_id == run.id))
    parts = ["rows", "verdict", "uploads", *(f"step-{checkpoint.step}" for checkpoint in run.checkpoints)]
    references.release(session, run.org, [run.id, *(f"{run.id}/{part}" for part in parts)], now)
    for table in (CheckpointRow, SourceRow):
        session.execute(delete(table).where(table.run_id == run.id))
    run.secrets.clear()
    run.deleted_at = now
    run.spec = {}
    run.folders = {}
    run.verdict_files = {}
    run.hf_token = run.idempotency_key = run.message = run.profile = run.verdict = run.latest_metrics = None
    run.warnings = []
    run.best = None
    run.evaluation = None
    run.prediction = None
    run.sweep = None
    run.wandb_url = None
    for attempt in run.attempts:
        attempt.message = None


def erase_history(plane: ControlPlane, run_id: str) -> None:
    """Erases a deleted run's log and metrics in batches, since SQLite needs as much free space as one deletes."""
    for table, key in ((LogRow, LogRow.id), (StepRow, StepRow.step)):
        own = table.run_id == run_id
        batch = select(key).where(own).order_by(key).limit(ROWS_AT_ONCE)
        erased = ROWS_AT_ONCE
        while erased == ROWS_AT_ONCE:
            with plane.sessions.begin() as session:
                erased = session.connection().execute(delete(table).where(own, key.in_(batch))).rowcount


def finish_deletions(plane: ControlPlane) -> None:
    """Completes the deletions that a restart or a full disk cut short."""
    has_history = exists().where(LogRow.run_id == RunRow.id) | exists().where(StepRow.run_id == RunRow.id)
    with plane.reads.begin() as session:
        run_ids = session.scalars(select(RunRow.id).where(RunRow.deleted_at.is_not(None), has_history)).all()
    for run_id in run_ids:
        erase_history(plane, run_id)


def drop_optimizer_states(session: Session, run: RunRow, now: datetime, is_finished: bool = False) -> None:
    """Only a resume reads one, from the latest checkpoint of a run that is not finished."""
    for row in run.checkpoints if is_finished else run.checkpoints[:-1]:
        if OPTIMIZER_FILE in row.files:
            _keep_only(session, run, row, row.files.keys() - {OPTIMIZER_FILE}, now)


def prune(plane: ControlPlane, most: int) -> int:
    """Drops the weights of checkpoints that are past their retention. Returns how many."""
    now = plane.clock()
    in_use = _needing((SourceRow.source == CheckpointRow.run_id) & (SourceRow.step == CheckpointRow.step)).exists()
    old = _past_retention(plane, now)
    same = DeploymentRow.run_id == CheckpointRow.run_id, DeploymentRow.step == CheckpointRow.step
    due = select(CheckpointRow).where(old, ~in_use, ~select(DeploymentRow.id).where(*same, DEPLOYED).exists())
    with plane.reads.begin() as session:
        found = session.execute(due.with_only_columns(CheckpointRow.run_id, CheckpointRow.step).limit(most)).all()
    for run_id, step in found:
        with plane.sessions.begin() as session:
            run = lock_run(session, run_id)
            if row := session.scalar(due.where(CheckpointRow.run_id == run_id, CheckpointRow.step == step)):
                # These are all that tells of the steps since the checkpoint before.
                _keep_only(session, run, row, {EPISODES_FILE, RECORD_FILE}, now)
                row.pruned = True
                row.superseded_at = None
                history.log(session, run, "detail", f"Pruned {run_id}/step-{step}")
    return len(found)


def _past_retention(plane: ControlPlane, now: datetime) -> ColumnElement[bool]:
    with plane.reads.begin() as session:  # Each time, since another replica may have been started with more days.
        stored = session.scalars(select(PlaneRow)).one()
        # So a server that lacks the variable keeps them no shorter than was asked for, nor than the default.
        days = max(stored.keep_checkpoint_days or 0, plane.settings.keep_checkpoint_days)
        old = CheckpointRow.superseded_at <= now - timedelta(days=days)
        if stored.retention_unknown_until:
            return old & CheckpointRow.run.has(RunRow.created_at > stored.retention_unknown_until)
        return old


def _keep_only(session: Session, run: RunRow, row: CheckpointRow, names: set[str], now: datetime) -> None:
    kept = {name: digest for name, digest in row.files.items() if name in names}
    references.release(session, run.org, [f"{run.id}/step-{row.step}"], now, {*row.files.values()} - {*kept.values()})
    row.files = kept


def _needing(what: ColumnElement[bool]) -> Select[str]:
    """The runs that build on it and are not done. One that failed or was cancelled may be resumed."""
    users = select(SourceRow.run_id).join(RunRow, RunRow.id == SourceRow.run_id)
    return users.where(what, RunRow.state != RunState.DONE)
