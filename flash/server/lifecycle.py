"""Every change of a run's or an attempt's state."""

import hashlib
import secrets

from sqlalchemy import delete
from sqlalchemy.orm import Session

from flash.core.errors import ConflictError
from flash.core.events import Level
from flash.core.ids import new_run_id
from flash.core.spec import RunSpec
from flash.core.states import AttemptState, Reason, RunState
from flash.providers.base import Provider
from flash.server.tables import AttemptRow, LogRow, MachineRow, RunRow, SecretRow, StepRow, now

MOST_RETRIES = 5


def submit(session: Session, spec: RunSpec, package: str, device: str | None, values: dict[str, str]) -> RunRow:
    while session.get(RunRow, run_id := new_run_id()):
        pass
    run = RunRow(id=run_id, spec=spec.to_tables(), package=package, device=device)
    run.secrets = [SecretRow(name=name, value=value) for name, value in values.items()]
    session.add(run)
    session.flush()
    return run


def start_attempt(session: Session, run: RunRow, provider: Provider) -> tuple[MachineRow, str]:
    """Record an attempt from the latest checkpoint. Returns its machine, not yet launched, and the worker's token."""
    token, number = secrets.token_urlsafe(32), len(run.attempts) + 1
    run.state, run.step = RunState.PROVISIONING, run.checkpoints[-1].step if run.checkpoints else 0
    # The steps after that checkpoint will be taken again.
    session.execute(delete(StepRow).where(StepRow.run_id == run.id, StepRow.step > run.step))
    machine = MachineRow(name=f"flash-{run.id}-{number}", provider=provider.name, hourly_usd=provider.hourly_usd)
    run.attempts.append(AttemptRow(number=number, token_hash=hash_token(token), from_step=run.step, machine=machine))
    return machine, token


def end_attempt(session: Session, attempt: AttemptRow, reason: Reason, message: str = "") -> None:
    run = attempt.run
    attempt.state, attempt.reason, attempt.message, attempt.ended_at = (
        AttemptState.ENDED,
        reason,
        message or None,
        now(),
    )
    run.progress = None
    if attempt.stop_asked_at:
        return  # Its run was cancelled, and may have been resumed since.
    if reason.worth_retrying and run.retries < MOST_RETRIES:
        run.state, run.retries = RunState.QUEUED, run.retries + 1
        origin = f"the checkpoint of step {run.checkpoints[-1].step}" if run.checkpoints else "the start"
        log(session, run, "warning", f"attempt {attempt.number} ended: {message}. Trying again from {origin}")
    else:
        _end_run(run, RunState.DONE if reason is Reason.COMPLETED else RunState.FAILED, reason, message)
        log(session, run, "detail", f"Run {run.state}" + (f": {message}" if message else ""))


def cancel(session: Session, run: RunRow) -> None:
    if run.state is RunState.CANCELLED:
        return
    if run.state.ended:
        raise ConflictError(f"{run.id} has already ended: it is {run.state}")
    _end_run(run, RunState.CANCELLED, Reason.CANCELLED)
    log(session, run, "detail", "Run cancelled")
    if run.attempts and run.attempts[-1].state is not AttemptState.ENDED:
        run.attempts[-1].stop_asked_at = run.attempts[-1].stop_asked_at or now()


def resume(session: Session, run: RunRow) -> None:
    if run.state is RunState.DONE:
        raise ConflictError(f'{run.id} is done; to train it further, start a run with init_from_adapter = "{run.id}"')
    if not run.state.ended:
        raise ConflictError(f"{run.id} is still {run.state}; only a cancelled or failed run can be resumed")
    run.state, run.reason, run.message, run.ended_at, run.retries = RunState.QUEUED, None, None, None, 0
    log(session, run, "detail", "Run resumed")


def log(session: Session, run: RunRow, level: Level, text: str) -> None:
    session.add(LogRow(run_id=run.id, level=level, text=text))


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _end_run(run: RunRow, state: RunState, reason: Reason, message: str = "") -> None:
    run.state, run.reason, run.message, run.ended_at = state, reason, message or None, now()
    if state is RunState.DONE:
        run.secrets.clear()
