"""Ends attempts that never report, fall silent, ignore a cancel or reach a cap. No provider can delay it."""

from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.states import AttemptState, Reason
from flash.core.wording import duration
from flash.server import ledger, lifecycle
from flash.server.caps import Budget, caps_of, name_cap
from flash.server.plane import Plane
from flash.server.tables import AttemptRow
from flash.server.terms import terms

# A gap between two steps that is longer than this means that the plane was down, or the laptop asleep.
ABSENCE = timedelta(seconds=30)
STEPS_AHEAD = 1.5
# How long a cancelled run's worker gets to upload its last checkpoint and end.
CANCEL_SECONDS = 900


class Deadlines:
    def __init__(self, plane: Plane) -> None:
        self._plane = plane
        self._listening_since = self._last_step = plane.clock()

    def step(self) -> None:
        with self._plane.sessions.begin() as session:
            now = self._plane.clock()
            if now - self._last_step > ABSENCE:  # No worker could be heard meanwhile.
                self._listening_since = now
            self._last_step = now
            for attempt in session.scalars(select(AttemptRow).where(AttemptRow.state != AttemptState.ENDED)).all():
                ending = _keep_cap(session, attempt, now) or self._silence(attempt, now) or self._overdue(attempt, now)
                if ending:
                    lifecycle.end_attempt(session, attempt, *ending, now)

    def _overdue(self, attempt: AttemptRow, now: datetime) -> tuple[Reason, str] | None:
        if not attempt.stop_asked_at or attempt.cap:
            return None
        if (now - max(attempt.stop_asked_at, self._listening_since)).total_seconds() <= CANCEL_SECONDS:
            return None
        return Reason.CANCELLED, f"its worker did not stop within {duration(CANCEL_SECONDS)}"

    def _silence(self, attempt: AttemptRow, now: datetime) -> tuple[Reason, str] | None:
        allowed = terms(attempt.machine.provider)
        if (now - max(attempt.heard_at, self._listening_since)).total_seconds() <= allowed.silence:
            return None
        if attempt.state is AttemptState.RUNNING:
            return Reason.WORKER_LOST, "its worker stopped reporting"
        if (now - attempt.started_at).total_seconds() > allowed.boot:
            return Reason.LAUNCH_FAILED, f"its worker did not report within {duration(allowed.boot)}"
        return None


def _keep_cap(session: Session, attempt: AttemptRow, now: datetime) -> tuple[Reason, str] | None:
    run, machine = attempt.run, attempt.machine
    rate = max(machine.hourly_usd, sum(charge.hourly_usd for charge in ledger.running(machine)))
    if attempt.number < run.counted_from:  # Cancelled, and resumed since with an allowance that is not this one's.
        return None
    budget = Budget.of(run, now)
    room, reserve = budget.room(rate, machine.billing_seconds), budget.reserve(rate)
    if room is None:
        return None
    # The billing unit that has begun is counted as spent, and the rest of it is still to be had.
    left = room.seconds + ledger.paid_ahead(machine, now) - reserve.to_end
    ahead = STEPS_AHEAD * _step_seconds(attempt) + reserve.to_save
    if left <= ahead and not attempt.stop_asked_at:
        attempt.stop_asked_at, attempt.cap = now, room.cap
        lifecycle.log(session, run, "warning", f"stopping the run, to keep {name_cap(caps_of(run), room.cap)}")
    if left <= 0 or (attempt.cap and attempt.state is AttemptState.STARTING):
        return attempt.cap or Reason.CANCELLED, ""
    return None


def _step_seconds(attempt: AttemptRow) -> float:
    """As measured on this machine, or else as estimated. Until training begins, there is no step to finish."""
    run, placed = attempt.run, attempt.machine.placed
    if run.step > attempt.from_step:
        return (run.latest_metrics or {}).get("seconds") or 0
    return placed.step_seconds or 0 if placed and (run.progress or {}).get("phase") == "training" else 0
