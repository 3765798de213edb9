"""Every change of a run's or an attempt's state."""

import secrets
from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from flash.core.errors import ConflictError
from flash.core.ids import new_run_id
from flash.core.states import AttemptState, Reason, RunState
from flash.core.wire import Allowance, JobKind
from flash.server.accounts.keys import hash_token
from flash.server.artifacts import references
from flash.server.billing.caps import caps_of, grant, name_cap
from flash.server.db.tables.runs import AttemptRow, MachineRow, RunRow, StepRow
from flash.server.runs import retention
from flash.server.runs.history import log, move
from flash.server.runs.trials import require_own_machine

MOST_RETRIES = 5


def enqueue(session: Session, run: RunRow) -> None:
    """Gives a new job of any kind its id, and queues it."""
    run.id = new_run_id()
    while session.get(RunRow, run.id):
        run.id = new_run_id()
    session.add(run)
    session.flush()
    move(session, run, RunState.QUEUED)


def wait(session: Session, run: RunRow, why: str) -> None:
    """Records why a queued run has no machine."""
    if run.waiting is None:
        log(session, run, "info", f"Waiting for a machine: {why}")
    run.waiting = why


def start_attempt(session: Session, run: RunRow, machine: MachineRow, now: datetime) -> str:
    """Record an attempt from the latest checkpoint, on a machine that is not yet launched. Returns its token."""
    token = secrets.token_urlsafe(32)
    move(session, run, RunState.PROVISIONING)
    for one in (run, *run.trials):
        _rewind(session, one)
    attempt = AttemptRow(number=len(run.attempts) + 1, token_hash=hash_token(token), from_step=run.step)
    attempt.machine = machine
    attempt.started_at = now
    attempt.heard_at = now
    run.attempts.append(attempt)
    return token


def _rewind(session: Session, run: RunRow) -> None:
    """The steps after its latest checkpoint will be taken again."""
    run.step = run.saved_step
    session.execute(delete(StepRow).where(StepRow.run_id == run.id, StepRow.step > run.step))
    run.latest_metrics = session.scalar(select(StepRow.metrics).filter_by(run_id=run.id, step=run.step))


def withdraw_attempt(session: Session, attempt: AttemptRow) -> None:
    """Removes an attempt for which the provider created nothing, since it was no try at the run."""
    run = attempt.run
    run.counted_from = min(run.counted_from, attempt.number)
    if run.state is RunState.PROVISIONING:
        move(session, run, RunState.QUEUED)
    session.delete(attempt.machine)
    session.delete(attempt)


def end_attempt(
    session: Session, attempt: AttemptRow, reason: Reason, message: str, now: datetime, used_cache: bool = False
) -> None:
    """Ends an attempt, and then queues its run for a retry or ends it too."""
    run = attempt.run
    can_resume = run.kind is not JobKind.SERVING
    saved = run.saved_step
    origin = f"the checkpoint of step {saved}" if saved else "the start"
    if saved and run.kind is JobKind.SWEEP:
        origin = "its trials' checkpoints"
    if run.prediction:
        origin = f"row {run.prediction['done'] + 1:,}"
    worth_retrying = reason.worth_retrying or (used_cache and reason is Reason.TRAINER_CRASHED)
    if attempt.cap and (worth_retrying or reason in (Reason.CANCELLED, attempt.cap)):
        reason = attempt.cap
        message = f"the run was stopped to keep {name_cap(caps_of(run, now), reason)}"
        message += f"; it can be resumed from {origin}" if can_resume else ""
    elif reason in (Reason.COST_CAP, Reason.TIME_CAP, Reason.OVER_BUDGET):  # The trainer or the worker has kept it.
        message = f"the run was stopped to keep {name_cap(caps_of(run, now), reason)}: {message}"
    attempt.state = AttemptState.ENDED
    attempt.reason = reason
    attempt.message = message or None
    attempt.ended_at = now
    run.progress = None
    if reason is Reason.DISK_FULL:  # The files of a checkpoint that was cut short.
        references.release(session, run.org, [f"{run.id}/uploads"], now)
    if attempt.stop_asked_at and not attempt.cap:
        return  # Its run was cancelled, and may have been resumed since.
    if saved > attempt.from_step:
        run.retries = 0  # A long run on spot machines is interrupted any number of times, and still gets there.
    if reason is Reason.OUT_OF_MEMORY:  # The planner says when there is nothing left to try.
        run.out_of_memory = [*run.out_of_memory, attempt.machine.placement]
        move(session, run, RunState.QUEUED)
        log(session, run, "warning", f"attempt {attempt.number} ran out of memory")
    elif reason is Reason.UNREACHABLE and _is_repeated(run, attempt):
        advice = "Flash needs outgoing connections to any port, or else FLASH_PUBLIC_URL for machines to call"
        finish(session, run, reason, f"{message}. {advice}", now)
    elif reason is Reason.DISK_FULL and _is_repeated(run, attempt):
        advice = (
            "Free some space (`flash runs delete` removes a run's checkpoints), "
            f"and then `flash runs resume {run.id}` goes on from {origin}"
        )
        finish(session, run, reason, f"{message}. {advice}" if can_resume else message, now)
    elif worth_retrying and run.retries < MOST_RETRIES:
        run.retries += 1
        move(session, run, RunState.QUEUED)
        log(session, run, "warning", f"attempt {attempt.number} ended: {message}. Trying again from {origin}")
    else:
        finish(session, run, reason, message, now)


def _is_repeated(run: RunRow, attempt: AttemptRow) -> bool:
    """A full disk or a machine out of reach may be chance, so it gets one more try. Further ones would be in vain."""
    if run.retries >= MOST_RETRIES:
        return True
    return run.retries > 0 and run.attempts[attempt.number - 2].reason is attempt.reason


def finish(session: Session, run: RunRow, reason: Reason, message: str, now: datetime) -> None:
    """Ends a run as done or failed."""
    _end_run(session, run, RunState.DONE if reason is Reason.COMPLETED else RunState.FAILED, reason, message, now)
    log(session, run, "detail", f"Run {run.state}" + (f": {message}" if message else ""))


def cancel(session: Session, run: RunRow, now: datetime) -> None:
    """Ends a run at once, and asks its worker to stop."""
    require_own_machine(run, "cancel")
    if run.state is RunState.CANCELLED:
        return
    if run.state.ended:
        raise ConflictError(f"{run.id} has already ended: it is {run.state}")
    _end_run(session, run, RunState.CANCELLED, Reason.CANCELLED, "", now)
    log(session, run, "detail", "Run cancelled")
    _ask_to_stop(session, run, now)


def release(session: Session, host: RunRow, now: datetime) -> None:
    """Ends a serving job that has nothing left to serve. Its worker answers the requests that are under way."""
    _end_run(session, host, RunState.DONE, Reason.COMPLETED, "", now)
    log(session, host, "info", "Nothing is left to serve, so the machine is given back")
    _ask_to_stop(session, host, now)


def _ask_to_stop(session: Session, run: RunRow, now: datetime) -> None:
    if run.attempts and run.attempts[-1].state is not AttemptState.ENDED:
        attempt = run.attempts[-1]
        attempt.stop_asked_at = attempt.stop_asked_at or now
        attempt.cap = None
        attempt.check_at = None
        if attempt.state is AttemptState.STARTING:  # It has nothing to save, and may take minutes to boot.
            end_attempt(session, attempt, Reason.CANCELLED, "", now)


def resume(session: Session, run: RunRow, allowance: Allowance, now: datetime) -> None:
    """Queues a failed or cancelled run again, with caps that count from zero."""
    require_own_machine(run, "resume")
    if run.kind is JobKind.SERVING:
        raise ConflictError(f"{run.id} was the host of deployments; the next request to one of them starts another")
    if run.state is RunState.DONE and run.kind is not JobKind.TRAINING:
        raise ConflictError(f"{run.id} is done")
    if run.state is RunState.DONE:
        raise ConflictError(f'{run.id} is done; to train it further, start a run with init_from_adapter = "{run.id}"')
    if not run.state.ended:
        raise ConflictError(f"{run.id} is still {run.state}; only a cancelled or failed run can be resumed")
    if run.reason is Reason.OUT_OF_MEMORY:
        run.out_of_memory = []  # Whatever else was using the GPU may have gone.
    run.reason = None
    run.message = None
    run.ended_at = None
    run.retries = 0
    move(session, run, RunState.QUEUED)
    run.resumed_at = now
    was_capped = bool(caps_of(run, now).describe())
    grant(run, allowance)
    if granted := caps_of(run, now).describe():
        log(session, run, "info", f"Run resumed with a fresh allowance of {granted}")
    elif was_capped:
        log(session, run, "info", "Run resumed with a fresh allowance: its next machine gets the default caps")
    else:
        log(session, run, "detail", "Run resumed")


def _end_run(session: Session, run: RunRow, state: RunState, reason: Reason, message: str, now: datetime) -> None:
    run.reason = reason
    run.message = message or None
    run.ended_at = now
    run.waiting = None
    run.followed_at = None
    move(session, run, state)
    if state is RunState.DONE:
        for one in (run, *run.trials):
            retention.drop_optimizer_states(session, one, now, is_finished=True)
    if state is RunState.DONE or run.kind is JobKind.SERVING:
        run.secrets.clear()
        run.hf_token = None
