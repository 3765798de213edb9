"""Applies a worker's report to its run."""

from datetime import datetime

from sqlalchemy.orm import Session

from flash.core.errors import ConflictError
from flash.core.events import Ended, Event, Judged, Log, Progress, Report, Saved, Stepped
from flash.core.states import AttemptState, RunState
from flash.server import lifecycle
from flash.server.artifacts import ArtifactStore
from flash.server.tables import AttemptRow, CheckpointRow, StepRow


def receive(session: Session, artifacts: ArtifactStore, attempt: AttemptRow, report: Report, now: datetime) -> None:
    # A report that ends too early is from a second worker: RunPod starts a command again when it dies.
    if not report.first <= attempt.events_received <= report.first + len(report.events):
        raise ConflictError(f"this report begins at event {report.first}, but the next is {attempt.events_received}")
    attempt.state, attempt.heard_at = AttemptState.RUNNING, now
    if attempt.run.state is RunState.PROVISIONING:
        attempt.run.state = RunState.RUNNING
    # A worker whose answer was lost sends the same events again.
    for event in report.events[attempt.events_received - report.first :]:
        if isinstance(event, Saved | Judged) and not all(map(artifacts.has, event.files.values())):
            raise ConflictError("this report names a file that was not uploaded")
        _apply(session, attempt, event, now)
        attempt.events_received += 1


def _apply(session: Session, attempt: AttemptRow, event: Event, now: datetime) -> None:
    run = attempt.run
    match event:
        case Log():
            lifecycle.log(session, run, event.level, event.text)
        case Progress():
            run.progress = event.model_dump()
        case Stepped():
            run.step, run.steps, run.latest_metrics = event.step, event.steps, event.metrics
            session.merge(StepRow(run_id=run.id, step=event.step, metrics=event.metrics))
        case Saved():
            run.checkpoints.append(CheckpointRow(step=event.step, final=event.final, files=event.files))
            lifecycle.log(session, run, "detail", f"Saved {run.id}/step-{event.step}")
        case Judged():
            run.verdict, run.verdict_files = event.verdict.model_dump(), event.files
        case Ended():
            lifecycle.end_attempt(session, attempt, event.reason, event.message, now)
