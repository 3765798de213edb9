"""The caps that a worker keeps by itself while the server is away."""

from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from flash.core.events import LONGEST_OFFLINE_SECONDS, PATIENCE_SECONDS, OfflineLimits
from flash.core.machines import PROVIDERS
from flash.core.states import AttemptState, Reason
from flash.core.wire import JobKind
from flash.server.billing import ledger
from flash.server.billing.caps import END_SECONDS, SAVE_SECONDS, Budget, caps_of
from flash.server.billing.quotas import Quota
from flash.server.db.tables.accounts import OrgRow
from flash.server.db.tables.runs import AttemptRow, MachineRow

# RunPod's price. Vast's hosts name their own.
STOPPED_DISK_USD_PER_GB_DAY = 0.20 / 30
# Assumed for parking, a second start and the upload.
RESTART_SECONDS = 600
PARKING_SHARE = 0.25
# Near its cap, a run must not be stopped for that reserve by a moment without a network.
LEAST_OFFLINE_SECONDS = 300


def limits_of(session: Session, attempt: AttemptRow, now: datetime) -> OfflineLimits:
    """From now on. Its organisation's budget counts as if all of that one's machines went on too."""
    machine = attempt.machine
    rate = machine.hourly_usd
    budget = Budget.of(attempt.run, now)
    reserve = budget.reserve(rate)
    limits = OfflineLimits(seconds=LONGEST_OFFLINE_SECONDS, cap=Reason.TIME_CAP, to_save=SAVE_SECONDS)
    if room := budget.room(rate, machine.billing_seconds):
        seconds = room.seconds + ledger.paid_ahead(machine, now) - reserve.to_end
        limits = OfflineLimits(seconds=seconds, cap=room.cap, to_save=reserve.to_save)
    org = session.get_one(OrgRow, attempt.run.org)
    if rate and org.monthly_budget_usd is not None:
        seconds = Quota.of(session, org, now).seconds_left() - machine.billing_seconds - END_SECONDS
        if seconds < limits.seconds:
            limits = OfflineLimits(seconds=seconds, cap=Reason.OVER_BUDGET, to_save=SAVE_SECONDS)
    limits.seconds = min(limits.seconds, LONGEST_OFFLINE_SECONDS)
    if rate and budget.caps.max_cost_usd:
        fees = attempt.teacher_usd + attempt.judge_usd
        limits.usd = budget.caps.max_cost_usd - budget.usd + fees - reserve.to_end * rate / 3600
        limits.hourly_usd = rate
    return limits


def training_limits(session: Session, attempt: AttemptRow, now: datetime) -> OfflineLimits:
    """For a worker that has started: its caps, less the time for which nobody waits and the money for parking."""
    limits = limits_of(session, attempt, now)
    limits.may_park = may_park(attempt)
    if not _is_awaited(attempt):
        limits.seconds = min(limits.seconds, PATIENCE_SECONDS)
    if limits.may_park and limits.usd is not None:
        left_usd = limits.usd - attempt.teacher_usd - attempt.judge_usd
        reserve_usd = _parking_reserve(attempt.machine, caps_of(attempt.run, now).max_cost_usd or 0, left_usd)
        limits.usd -= reserve_usd
        if (seconds := (left_usd - reserve_usd) / limits.hourly_usd * 3600) < limits.seconds:
            limits.seconds = seconds
            limits.cap = Reason.COST_CAP
    return limits


def may_park(attempt: AttemptRow) -> bool:
    """Whether its machine stops, and is not deleted, when it can wait no longer for the server."""
    ends_itself = PROVIDERS[attempt.machine.provider].ends_itself
    return ends_itself and attempt.run.kind is not JobKind.SERVING and _is_awaited(attempt)


def _is_awaited(attempt: AttemptRow) -> bool:
    return not (attempt.run.followed_at or is_cancelled(attempt))  # A lease cannot outlast the server's absence.


def _parking_reserve(machine: MachineRow, cap_usd: float, left_usd: float) -> float:
    """The dollars of a cap that are kept back for a day of the stopped machine's disk, and for the hand-over."""
    usd_per_second = machine.hourly_usd / 3600
    wanted = machine.placed.disk_gb * STOPPED_DISK_USD_PER_GB_DAY + RESTART_SECONDS * usd_per_second
    return max(min(wanted, PARKING_SHARE * cap_usd, left_usd - LEAST_OFFLINE_SECONDS * usd_per_second), 0)


def is_cancelled(attempt: AttemptRow) -> bool:
    """Whether it has been asked to stop, and not for a cap."""
    return attempt.stop_asked_at is not None and attempt.cap is None


def grant_limits(session: Session, attempt: AttemptRow, now: datetime) -> OfflineLimits | None:
    """None for a serving job, which is of no use without the server."""
    if attempt.run.kind is JobKind.SERVING:
        return None
    limits = training_limits(session, attempt, now)
    to_end = Budget.of(attempt.run, now).reserve(attempt.machine.hourly_usd).to_end
    attempt.offline_until = now + timedelta(seconds=limits.seconds + to_end)
    return limits


def note_heard(attempt: AttemptRow, parked_after: float | None, now: datetime) -> None:
    """Records a report's arrival. The first from a parked machine also says when that stopped."""
    machine = attempt.machine
    if parked_after is not None and machine.parked_at:
        stopped_at = (attempt.silent_since or attempt.heard_at) + timedelta(seconds=parked_after + END_SECONDS)
        machine.parked_at = ledger.date_stop(machine, machine.parked_at, stopped_at)
    attempt.silent_since = attempt.heard_at if could_have_parked(attempt, attempt.heard_at, now) else None
    attempt.heard_at = now


def could_have_parked(attempt: AttemptRow, silent_since: datetime, now: datetime) -> bool:
    """Whether a worker that has been silent for so long has run out of patience or of its cap."""
    if attempt.offline_until is None:
        return False
    has_reached_cap = now + timedelta(seconds=END_SECONDS) >= attempt.offline_until
    return has_reached_cap or (now - silent_since).total_seconds() >= PATIENCE_SECONDS


def date_own_ending(machine: MachineRow, missed_at: datetime) -> None:
    """A machine that was gone when the server came back had ended itself at its cap, if not before."""
    attempt = machine.attempt
    if attempt.state is AttemptState.ENDED or machine.parked_at:  # The server may have seen it outlive its cap.
        return
    until = attempt.offline_until
    if attempt.run.kind is JobKind.SERVING:
        until = attempt.heard_at + timedelta(seconds=PATIENCE_SECONDS + END_SECONDS)
    if until and PROVIDERS[machine.provider].ends_itself and attempt.heard_at < until:
        for charge in machine.charges:
            if charge.ended_at == missed_at:
                charge.ended_at = max(charge.began_at, min(missed_at, until))
