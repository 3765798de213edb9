"""Applies a worker's report to its run."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from flash.common.archive import size_text
from flash.common.redaction import masked
from flash.core.alerts import MOST_WARNINGS
from flash.core.errors import ConflictError
from flash.core.events import (
    LONGEST_TEXT,
    Derived,
    Ended,
    Evaluated,
    Event,
    Judged,
    Log,
    OfTrial,
    Predicted,
    Progress,
    Ranked,
    Report,
    Saved,
    Spent,
    Stepped,
    Tracked,
    Warned,
    unwrapped,
)
from flash.core.ids import Manifest
from flash.core.prediction import Prediction
from flash.core.states import AttemptState, RunState
from flash.core.wording import counted
from flash.server.artifacts import references
from flash.server.billing.offline import note_heard
from flash.server.control_plane import ControlPlane
from flash.server.db.engine import add_at_commit
from flash.server.db.tables.artifacts import ArtifactReferenceRow
from flash.server.db.tables.runs import AttemptRow, CheckpointRow, RunRow, StepRow
from flash.server.runs import history, lifecycle, retention, warm_pool
from flash.server.runs.trials import lock_trials, store_standing
from flash.server.storage.encryption import SealedError
from flash.spec.validation import with_derived_tables

# An attempt's log may be this far ahead of its rate. A line counts as its characters and the size of its row.
LOG_BYTES_PER_SECOND = 64 * 2**10
LOG_BURST_BYTES = 16 * 2**20
ROW_BYTES = 100
# A step that is this much slower than the last has the caps looked at again.
SLOWER = 1.25
MOST_STEPS = 2**31 - 1


def receive(session: Session, plane: ControlPlane, attempt: AttemptRow, report: Report) -> None:
    """Applies those of the report's events that are new."""
    # A report that ends too early is from a second worker: RunPod starts a command again when it dies.
    if not report.first <= attempt.events_received <= report.first + len(report.events):
        raise ConflictError(f"this report begins at event {report.first}, but the next is {attempt.events_received}")
    # A worker whose answer was lost sends the same events again.
    run = attempt.run
    now = plane.clock()
    events = report.events[attempt.events_received - report.first :]
    secrets = _secrets(plane, run) if events else []
    drained = max((now - attempt.heard_at).total_seconds(), 0) * LOG_BYTES_PER_SECOND
    attempt.log_bytes = max(attempt.log_bytes - drained, 0)
    note_heard(attempt, report.parked_after, now)
    attempt.events_received += len(events)
    if attempt.state is AttemptState.STARTING:
        attempt.state = AttemptState.RUNNING
        attempt.check_at = None
    if run.state is RunState.PROVISIONING and not attempt.stop_asked_at:
        history.move(session, run, RunState.RUNNING)
    trials = lock_trials(session, run) if any(isinstance(event, OfTrial) for event in events) else {}
    kept = [event for event in events if _is_within_rate(attempt, unwrapped(event)[1])]
    if dropped := len(events) - len(kept):
        limit = f"the log is over its limit of {size_text(LOG_BYTES_PER_SECOND)} a second"
        history.log(session, run, "warning", f"{counted(dropped, 'line')} dropped: {limit}")
    for event in kept:
        event = masked(event, secrets)
        if isinstance(event, OfTrial):
            _apply_to_trial(session, plane, attempt, trials, event, now)
        else:
            _apply(session, plane, attempt, run, event, now)
        if isinstance(event, Ended):
            break


def _secrets(plane: ControlPlane, run: RunRow) -> list[str]:
    """The worker masks them too, but any program may hold its token."""
    environment = run.spec.get("environment", {})
    has_judges_key = environment.get("judge", {}).get("api_key_env")
    has_teachers_key = run.spec.get("train", {}).get("teacher_api_key_env")
    has_secrets = environment.get("secrets") or has_judges_key or has_teachers_key
    sealed = [row.value for row in run.secrets] if has_secrets or "wandb" in run.spec or "models" in run.spec else []
    with suppress(SealedError):
        return [plane.vault.open(value) for value in (*sealed, run.hf_token) if value]
    return []


def _is_within_rate(attempt: AttemptRow, event: Event) -> bool:
    if not isinstance(event, Log | Warned):
        return True
    # Flash's own lines have more room, so that a flood of output cannot hide why a run failed.
    if attempt.log_bytes > LOG_BURST_BYTES * (1 if isinstance(event, Log) and event.level == "output" else 2):
        return False
    attempt.log_bytes += min(len(event.text), LONGEST_TEXT) + ROW_BYTES
    return True


def _apply_to_trial(
    session: Session, plane: ControlPlane, attempt: AttemptRow, trials: dict[str, RunRow], told: OfTrial, now: datetime
) -> None:
    """Its sweep counts its steps, and shows its warnings and its verdict."""
    sweep = attempt.run
    if told.run not in trials:
        raise ConflictError(f"this report names a run that is no trial of {sweep.id}")
    trial = trials[told.run]
    _apply(session, plane, attempt, trial, told.event, now)
    match told.event:
        case Stepped(metrics=metrics):
            sweep.step = min(sum(one.step for one in trials.values()), MOST_STEPS)
            sweep.latest_metrics = metrics
        case Log(level="warning", text=text) | Warned(text=text):
            history.log(session, sweep, "warning", f"{trial.id}: {text.replace('RUN/', f'{trial.id}/')}")
        case Judged():
            sweep.verdict = trial.verdict


def _apply(
    session: Session, plane: ControlPlane, attempt: AttemptRow, run: RunRow, event: Event, now: datetime
) -> None:
    """`run` is the attempt's own, or one of its trials."""
    match event:
        case Log():
            history.log(session, run, event.level, event.text)
        case Progress():
            if event.phase != (run.progress or {}).get("phase"):
                attempt.check_at = None
            run.progress = event.model_dump()
        case Derived():
            run.spec = with_derived_tables(run.spec, event.train)
        case Stepped():
            last = (run.latest_metrics or {}).get("seconds") if run.step > attempt.from_step else 0
            if (event.metrics.get("seconds") or 0) > SLOWER * (last or 0) + 1:
                attempt.check_at = None
            run.step = event.step
            run.steps = event.steps
            run.latest_metrics = event.metrics
            add_at_commit(session, StepRow, run_id=run.id, step=event.step, metrics=event.metrics)
            history.note(session, run, "step", attempt=attempt.number, **event.model_dump(exclude={"kind"}))
        case Spent():
            attempt.teacher_usd = max(attempt.teacher_usd, event.teacher_usd)
            attempt.judge_usd = max(attempt.judge_usd, event.judge_usd)
            if attempt.machine.hourly_usd:  # It leaves less for the machine.
                attempt.check_at = None
        case Warned():
            alert = event.model_dump(exclude={"kind"}) | {"text": event.text.replace("RUN/", f"{run.id}/")[:1000]}
            history.log(session, run, "warning", alert["text"])
            if len(run.warnings) < MOST_WARNINGS and all(one["code"] != event.code for one in run.warnings):
                run.warnings = [*run.warnings, alert]
        case Tracked():
            if event.url != run.wandb_url:
                history.log(session, run, "info", f"W&B: {event.url}")
            run.wandb_url = event.url
        case Saved():
            _publish(session, plane, run, event, now)
        case Judged():
            _replace_verdict_files(session, plane, run, event.files, now)
            run.verdict = event.verdict.model_dump()
            bulky = {"examples": True, "suites": True}
            left_out: Any = {**bulky, "best": bulky}
            history.note(session, run, "verdict", **event.verdict.model_dump(exclude=left_out))
        case Evaluated():
            _replace_verdict_files(session, plane, run, event.files, now)
            run.evaluation = event.evaluation.with_machine_costs(attempt.machine.hourly_usd).model_dump()
        case Predicted():
            _add_part(session, plane, run, event)
        case Ranked():
            store_standing(run, event.sweep)
            history.move_trials(session, run)
        case Ended():
            lifecycle.end_attempt(session, attempt, event.reason, event.message, now, event.used_cache)
            if event.next_token_hash and not attempt.machine.parked_at:
                warm_pool.keep(session, attempt, event.next_token_hash, now)


def _replace_verdict_files(session: Session, plane: ControlPlane, run: RunRow, files: Manifest, now: datetime) -> None:
    replaced = set(run.verdict_files.values()) - set(files.values())
    references.release(session, run.org, [f"{run.id}/verdict"], now, only=replaced)
    _keep_files(session, plane, run, f"{run.id}/verdict", files)
    run.verdict_files = files


def _add_part(session: Session, plane: ControlPlane, run: RunRow, event: Predicted) -> None:
    """Only the very next rows, so that none is stored twice or passed over."""
    so_far = Prediction.model_validate(run.prediction or {"rows": event.rows})
    if event.part.first != so_far.done or event.rows != so_far.rows:
        raise ConflictError(f"{run.id} has stored {so_far.done:,} of {so_far.rows:,} rows, and these are not the next")
    _keep_files(session, plane, run, f"{run.id}/verdict", event.files)
    run.verdict_files = run.verdict_files | event.files
    run.prediction = so_far.after(event.part).model_dump()
    run.retries = 0  # It gets there, however often its machine is lost.


def _publish(session: Session, plane: ControlPlane, run: RunRow, event: Saved, now: datetime) -> None:
    name = f"{run.id}/step-{event.step}"
    last = run.checkpoints[-1] if run.checkpoints else None
    if last and event.step <= last.step:
        raise ConflictError(f"{run.id} already has a checkpoint of step {last.step}")
    _keep_files(session, plane, run, name, event.files)
    old_best = (run.best or {}).get("step")
    if event.best:
        run.best = event.best.model_dump() | {"step": event.step}
    spared = {*(run.spec.get("train", {}).get("save_at_steps") or ()), (run.best or {}).get("step")}
    for row in run.checkpoints:
        if (row is last or row.step == old_best) and row.step not in spared:
            row.superseded_at = now
    run.checkpoints.append(CheckpointRow(step=event.step, final=event.final, files=event.files))
    retention.drop_optimizer_states(session, run, now)
    history.log(session, run, "detail", f"Saved {name}")
    history.note(session, run, "checkpoint", id=name, step=event.step, final=event.final)


def _keep_files(session: Session, plane: ControlPlane, run: RunRow, holder: str, files: Manifest) -> None:
    digests = set(files.values())
    # Only what this run has uploaded. Its next attempt could otherwise fetch any file of its organisation.
    # A sweep's worker uploads for all its trials, and their files may be equal.
    job = session.get_one(RunRow, run.trial_of) if run.trial_of else run
    holders = (ArtifactReferenceRow.holder.startswith(f"{one.id}/") for one in (job, *job.trials))
    own = select(ArtifactReferenceRow.digest).where(or_(*holders))
    if set(session.scalars(own.where(ArtifactReferenceRow.digest.in_(digests)))) != digests:
        raise ConflictError("this report names a file that was not uploaded")
    references.add(session, plane, run.org, holder, digests)
    references.release(session, run.org, [f"{job.id}/uploads"], plane.clock(), only=digests)
