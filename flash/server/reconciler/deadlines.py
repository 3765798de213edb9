"""Ends attempts that miss their heartbeats, ignore a cancel, or reach a cap or a budget. It calls no provider."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Row, bindparam, or_, select
from sqlalchemy.orm import Session, selectinload

from flash.core.events import STEPS_AHEAD
from flash.core.states import AttemptState, Reason
from flash.core.wording import duration
from flash.providers.registry import provider_class
from flash.server.billing import ledger
from flash.server.billing.caps import END_SECONDS, SAVE_SECONDS, Budget, caps_of, name_cap
from flash.server.billing.offline import may_park
from flash.server.billing.quotas import Quota, month_of
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.accounts import OrgRow
from flash.server.db.tables.runs import LIVE, OPEN, AttemptRow, MachineRow, RunRow, lock_run
from flash.server.periodic import IntervalTimer, contained
from flash.server.placement.forwarding import is_forwarded, why_never_reached
from flash.server.reconciler import parking
from flash.server.runs import history, lifecycle

# A gap between two steps that is longer than this means that the server was down, or the laptop asleep.
ABSENCE = timedelta(seconds=30)
# How long a cancelled run's worker gets to upload its last checkpoint and end.
CANCEL_SECONDS = 900
# How long a machine may stay out of the forward's reach while its provider answers. Its worker trains on meanwhile.
CUT_SECONDS = 1800
# How long a worker that passed its cap out of the server's hearing gets to be heard again, and on a free machine to
# hand over what it has.
REACH_SECONDS = 600
FREE_HAND_OVER_SECONDS = 24 * 3600
# The longest between two looks at an attempt, and between two at the organisations' budgets.
LONGEST_CHECK_SECONDS = 300
BUDGET_SECONDS = 5
# Once a budget has only this long left, its runs are looked at with it.
NEARLY_SPENT_SECONDS = 3600
AT_ONCE = 20

_FREE_RUNS = (
    select(RunRow)
    .where(RunRow.id.in_(bindparam("ids", expanding=True)))
    .options(selectinload(RunRow.attempts).joinedload(AttemptRow.machine).joinedload(MachineRow.charges))
    .with_for_update(key_share=True, skip_locked=True)
)


class Deadlines:
    """Looks at each attempt when its `check_at` comes, and sets the next."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._budgets = IntervalTimer(plane.clock)
        self._listening_since = self._last_step = plane.clock()
        self._spent_at: dict[str, datetime] = {}
        """When each budget that is nearly spent runs out."""

    @property
    def listening_since(self) -> datetime:
        """When the server last came back from an absence."""
        return self._listening_since

    def step(self) -> None:
        due = self._due()
        now = self._plane.clock()
        if now - self._last_step > ABSENCE:  # No worker could be heard meanwhile.
            self._listening_since = now
        self._last_step = now
        for first in range(0, len(due), AT_ONCE):
            batch = due[first : first + AT_ONCE]
            checked = self._check_together(batch)
            for run_id, attempt_id in (one for one in batch if one.run_id not in checked):
                with contained(run_id), self._plane.sessions.begin() as session:
                    self._check_run(session, lock_run(session, run_id), {attempt_id})
                self._last_step = self._plane.clock()
            self._last_step = self._plane.clock()

    def _check_together(self, due: Sequence[Row[str, int]]) -> set[str]:
        """The runs that it checked. A transaction for each would keep a busy server from its requests for seconds."""
        try:
            with self._plane.sessions.begin() as session:
                runs = session.scalars(_FREE_RUNS, {"ids": [one.run_id for one in due]}).all()
                for run in runs:
                    self._check_run(session, run, {one.id for one in due})
                return {run.id for run in runs}
        except Exception:  # Checked alone, each meets its own fault, or none.
            return set()

    def _check_run(self, session: Session, run: RunRow, due: set[int]) -> None:
        for attempt in run.attempts:
            if attempt.id in due and attempt.state is not AttemptState.ENDED:
                self._check(session, attempt, self._plane.clock())

    def _due(self) -> Sequence[Row[str, int]]:
        now = self._plane.clock()
        latest = now + timedelta(seconds=LONGEST_CHECK_SECONDS)  # Beyond it, the clock was set back.
        due = or_(AttemptRow.check_at.is_(None), AttemptRow.check_at <= now, AttemptRow.check_at > latest)
        with self._plane.reads.begin() as session:
            if self._budgets.has_passed(BUDGET_SECONDS):
                self._spent_at = _nearly_spent(session, now)
                self._budgets.restart()
                paying = select(MachineRow.attempt_id).where(OPEN, MachineRow.org.in_(self._spent_at))
                due = or_(due, AttemptRow.id.in_(paying))
            return session.execute(select(AttemptRow.run_id, AttemptRow.id).where(LIVE, due)).all()

    def _check(self, session: Session, attempt: AttemptRow, now: datetime) -> None:
        if attempt.machine.parked_at:
            return self._check_parked(session, attempt, now)
        limits = [*_own_limit(attempt, now)]
        spent_at = self._spent_at.get(attempt.run.org)
        if spent_at and attempt.machine.hourly_usd:
            left = (spent_at - now).total_seconds() - attempt.machine.billing_seconds
            limits.append(_Limit(left - END_SECONDS, SAVE_SECONDS, Reason.OVER_BUDGET))
        if grace := self._hand_over_seconds(attempt, now):
            # Until a listing tells, a machine that may have parked itself is not said to have reached its cap.
            to_save = -math.inf if may_park(attempt) and attempt.heard_at < self._listening_since else math.inf
            limits = [one if one.left > 0 else _Limit(grace, to_save, one.cap) for one in limits]
        endings = [_enforce(session, attempt, limit, now) for limit in sorted(limits)]
        if ending := next(filter(None, endings), None) or self._silence(attempt, now) or self._overdue(attempt, now):
            reason, message = ending
            lifecycle.end_attempt(session, attempt, reason, message, now)
            return
        # Half of the time to a cap, since the steps may slow down meanwhile.
        waits = [(one.left - (0 if attempt.stop_asked_at else _ahead(attempt, one))) / 2 for one in limits]
        timeouts = provider_class(attempt.machine.provider).timeouts
        quiet = self._silence_left(attempt, now)
        if quiet < 0:
            quiet = timeouts.boot - (now - attempt.started_at).total_seconds()
        waits += [CANCEL_SECONDS - self._stopping(attempt, now), quiet]
        # Spread out, or all that a new leader has looked at together would come due together for ever.
        share = 0.25 + 0.75 * (attempt.id * 0.618 % 1)
        attempt.check_at = now + timedelta(seconds=share * max(0, min(LONGEST_CHECK_SECONDS, *waits)))

    def _check_parked(self, session: Session, attempt: AttemptRow, now: datetime) -> None:
        """It trains no more, and ending it for a cap would lose what has been paid for."""
        if ending := parking.overdue(attempt.machine, self._listening_since, now) or self._overdue(attempt, now):
            lifecycle.end_attempt(session, attempt, *ending, now)
        attempt.check_at = now + timedelta(seconds=parking.RESTART_INTERVAL_SECONDS)

    def _stopping(self, attempt: AttemptRow, now: datetime) -> float:
        asked_at = None if attempt.cap else attempt.stop_asked_at
        return (now - max(asked_at, self._listening_since)).total_seconds() if asked_at else 0

    def _audible(self, machine: MachineRow) -> tuple[bool, datetime]:
        """Whether its worker can be heard, and since when that, or else that it cannot, has been known."""
        if not is_forwarded(machine):
            return True, self._listening_since
        forwards = self._plane.forwards
        status = forwards.statuses.get(machine.name)
        if status and status.is_up:
            return True, max(self._listening_since, status.since)
        return False, max(self._listening_since, forwards.offline_at.get(machine.provider, self._listening_since))

    def _silence_left(self, attempt: AttemptRow, now: datetime) -> float:
        is_audible, since = self._audible(attempt.machine)
        if not is_audible and attempt.state is AttemptState.STARTING:
            since = self._listening_since  # It has no work to lose, and each failed listing would put its end off.
        allowed = provider_class(attempt.machine.provider).timeouts.heartbeat if is_audible else CUT_SECONDS
        return allowed - (now - max(attempt.heard_at, since)).total_seconds()

    def _hand_over_seconds(self, attempt: AttemptRow, now: datetime) -> float:
        """What is left of them. Such a worker has stopped by itself, and ending it would lose its checkpoints."""
        until = attempt.offline_until
        if until is None:
            return 0
        is_audible, since = self._audible(attempt.machine)
        is_free = not attempt.machine.hourly_usd
        if not is_audible and (is_free or attempt.machine.problem):  # It costs nothing, or could not be ended anyway.
            return REACH_SECONDS
        if may_park(attempt) and attempt.heard_at < since and (now - since).total_seconds() < parking.AWAKE_SECONDS:
            return parking.AWAKE_SECONDS  # A listing is about to tell whether it has parked itself.
        if since < until - timedelta(seconds=SAVE_SECONDS if is_free else 0):  # The cap can still be kept.
            return 0
        paid_allowance = parking.HAND_OVER_SECONDS if attempt.heard_at > since else REACH_SECONDS
        allowed = FREE_HAND_OVER_SECONDS if is_free else paid_allowance
        return max(allowed - (now - since).total_seconds(), 0)

    def _overdue(self, attempt: AttemptRow, now: datetime) -> tuple[Reason, str] | None:
        if self._stopping(attempt, now) <= CANCEL_SECONDS:
            return None
        return Reason.CANCELLED, f"its worker did not stop within {duration(CANCEL_SECONDS)}"

    def _silence(self, attempt: AttemptRow, now: datetime) -> tuple[Reason, str] | None:
        allowed = provider_class(attempt.machine.provider).timeouts
        if self._silence_left(attempt, now) >= 0:
            return None
        if why := why_never_reached(self._plane, attempt):
            return Reason.UNREACHABLE, why
        status = self._plane.forwards.statuses.get(attempt.machine.name)
        if status and not status.is_up:
            reason = Reason.WORKER_LOST if attempt.state is AttemptState.RUNNING else Reason.LAUNCH_FAILED
            return reason, f"its machine could not be reached by SSH for {duration(CUT_SECONDS)}: {status.fault}"
        if attempt.state is AttemptState.RUNNING:
            return Reason.WORKER_LOST, "its worker stopped reporting"
        if (now - attempt.started_at).total_seconds() > allowed.boot:
            return Reason.LAUNCH_FAILED, f"its worker did not report within {duration(allowed.boot)}"
        return None


class _Limit(NamedTuple):
    left: float
    """The seconds until the machine must be ended."""
    to_save: float
    cap: Reason


def _nearly_spent(session: Session, now: datetime) -> dict[str, datetime]:
    paying = OrgRow.name.in_(select(MachineRow.org).where(OPEN, MachineRow.hourly_usd > 0))
    orgs = session.scalars(select(OrgRow).where(OrgRow.monthly_budget_usd.is_not(None), paying)).all()
    lefts = {org.name: max(Quota.of(session, org, now).seconds_left(), 0) for org in orgs}
    horizon = min(NEARLY_SPENT_SECONDS, (month_of(now)[1] - now).total_seconds())
    return {org: now + timedelta(seconds=left) for org, left in lefts.items() if left < horizon}


def _own_limit(attempt: AttemptRow, now: datetime) -> Iterator[_Limit]:
    run = attempt.run
    machine = attempt.machine
    rate = max(machine.hourly_usd, sum(charge.hourly_usd for charge in ledger.running(machine)))
    if attempt.number < run.counted_from:  # Cancelled, and resumed since with an allowance that is not this one's.
        return
    budget = Budget.of(run, now)
    if room := budget.room(rate, machine.billing_seconds):
        # The billing unit that has begun is counted as spent, and the rest of it is still to be had.
        reserve = budget.reserve(rate)
        yield _Limit(room.seconds + ledger.paid_ahead(machine, now) - reserve.to_end, reserve.to_save, room.cap)


def _ahead(attempt: AttemptRow, limit: _Limit) -> float:
    return STEPS_AHEAD * _step_seconds(attempt) + limit.to_save


def _enforce(session: Session, attempt: AttemptRow, limit: _Limit, now: datetime) -> tuple[Reason, str] | None:
    if limit.left <= _ahead(attempt, limit) and not attempt.stop_asked_at:
        attempt.stop_asked_at = now
        attempt.cap = limit.cap
        cap = name_cap(caps_of(attempt.run, now), limit.cap)
        history.log(session, attempt.run, "warning", f"stopping the run, to keep {cap}")
    if limit.left <= 0 or (attempt.cap and attempt.state is AttemptState.STARTING):
        return attempt.cap or Reason.CANCELLED, ""
    return None


def _step_seconds(attempt: AttemptRow) -> float:
    """As measured on this machine, or else as estimated. Until training begins, there is no step to finish."""
    run = attempt.run
    if run.step > attempt.from_step:
        return (run.latest_metrics or {}).get("seconds") or 0
    is_training = (run.progress or {}).get("phase") == "training"
    return (attempt.machine.placed.step_seconds or 0) if is_training else 0
