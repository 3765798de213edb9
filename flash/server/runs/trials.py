"""A sweep's trials. Each is a run with no machine of its own, whose state follows its sweep's."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.errors import ConflictError
from flash.core.states import Reason, RunState
from flash.core.sweep import Sweep, Trial
from flash.server.db.tables.runs import RunRow


def lock_trials(session: Session, sweep: RunRow) -> dict[str, RunRow]:
    """By their ids. A writer locks them after their sweep, and before anything else."""
    own = select(RunRow).where(RunRow.trial_of == sweep.id).order_by(RunRow.id)
    return {trial.id: trial for trial in session.scalars(own.with_for_update(key_share=True))}


def require_own_machine(run: RunRow, command: str) -> None:
    """Refuses to do to a trial what only its sweep can have done."""
    if run.trial_of:
        raise ConflictError(f"{run.id} is a trial of the sweep {run.trial_of}, which trains it; {command} the sweep")


def require_not_needed(session: Session, run: RunRow) -> None:
    """A sweep that may be resumed goes on from its trials' checkpoints, also from those that have lost so far."""
    sweep = session.get(RunRow, run.trial_of) if run.trial_of else None
    if sweep and sweep.state is not RunState.DONE and not sweep.deleted_at:
        raise ConflictError(f"{run.id} is a trial of the sweep {sweep.id}; finish or delete that first")


def store_standing(sweep: RunRow, reported: Sweep) -> None:
    """Takes a worker's scores, for the very trials that were submitted."""
    stored = Sweep.model_validate(sweep.sweep or {"trials": []})
    runs = [trial.run for trial in stored.trials]
    if not runs or [trial.run for trial in reported.trials] != runs or reported.best not in (None, *runs):
        raise ConflictError(f"these are not the trials of {sweep.id}")
    trials = [
        new.model_copy(update={"values": old.values}) for old, new in zip(stored.trials, reported.trials, strict=True)
    ]
    sweep.sweep = reported.model_copy(update={"trials": trials}).model_dump()
    sweep.steps = reported.steps


def state_of(trial: Trial, sweep: RunRow) -> tuple[RunState, Reason | None, str | None]:
    """A trial's state, with its reason and its message."""
    if trial.diverged:
        return (
            RunState.FAILED,
            Reason.DIVERGED,
            f"it diverged by step {trial.stopped_at}, and lost the sweep {sweep.id}",
        )
    if trial.stopped_at is not None:
        message = f"the sweep {sweep.id} stopped it after step {trial.stopped_at}, since other trials were ahead"
        return RunState.CANCELLED, Reason.STOPPED_EARLY, message
    has_halted = sweep.state in (RunState.FAILED, RunState.CANCELLED)
    return sweep.state, sweep.reason, f"its sweep {sweep.id} has stopped" if has_halted else None
