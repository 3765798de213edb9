"""A run's log and its other events, in one order. The run's lock makes ids rise in the order of their commits."""

from typing import Any

from sqlalchemy.orm import Session

from flash.core.events import Level
from flash.core.states import RunState
from flash.core.sweep import Sweep
from flash.core.wire import EventKind, RunEvent
from flash.server.db.engine import add_at_commit
from flash.server.db.tables.runs import LogRow, RunRow
from flash.server.runs.trials import lock_trials, state_of


def log(session: Session, run: RunRow, level: Level, text: str) -> None:
    """Adds a line to the run's log."""
    if not run.deleted_at:
        add_at_commit(session, LogRow, run_id=run.id, kind="log", level=level, text=text, data=None)


def note(session: Session, run: RunRow, kind: EventKind, **data: Any) -> None:
    """Adds an event that is not a line of the log."""
    add_at_commit(session, LogRow, run_id=run.id, kind=kind, level="", text="", data=data)


def move(session: Session, run: RunRow, state: RunState) -> None:
    """Changes the run's state, and records that as an event."""
    run.state = state
    note(session, run, "state", state=state, reason=run.reason, message=run.message)
    if run.sweep:
        move_trials(session, run)


def move_trials(session: Session, run: RunRow) -> None:
    """Brings a sweep's trials into line with its state and its standing."""
    rows = lock_trials(session, run)
    for trial in Sweep.model_validate(run.sweep).trials:
        row = rows[trial.run]
        state, reason, message = state_of(trial, run)
        if (row.state, row.reason, row.message) != (state, reason, message):
            row.reason = reason
            row.message = message
            row.ended_at = (run.ended_at or run.attempts[-1].heard_at) if state.ended else None
            move(session, row, state)


def view_event(row: LogRow) -> RunEvent:
    """An event as the API shows it."""
    data = {"level": row.level, "text": row.text} if row.kind == "log" else row.data
    return RunEvent.model_validate({"cursor": row.id, "time": row.time, "kind": row.kind, "data": data})
