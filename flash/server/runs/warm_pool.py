"""Puts the rented machine of a run that is done into the warm pool, at that run's cost, and answers its polls."""

from datetime import datetime, timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from flash.core.errors import RefusedError
from flash.core.machines import PROVIDERS
from flash.core.states import MachineState, RunState
from flash.core.wire import HANDOVER_SECONDS, NextAttempt
from flash.core.wording import dollars, duration
from flash.server.billing import ledger
from flash.server.billing.caps import Budget, gpu_spec_of
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import LIVE, AttemptRow, MachineRow, RunRow
from flash.server.runs import history
from flash.spec.schema import LONGEST_KEEP_SECONDS


def keep(session: Session, attempt: AttemptRow, next_token_hash: str, now: datetime) -> None:
    """For as long as its spec asks, or else for a moment if a run is queued. Never beyond its caps.

    Only at clouds: own machines have no cold start to save, and others wait for their GPUs.
    """
    run = attempt.run
    machine = attempt.machine
    is_rented = machine.state is MachineState.UP and PROVIDERS[machine.provider].is_cloud
    if run.state is not RunState.DONE or not is_rented:
        return
    queued = select(RunRow.providers).where(RunRow.org == run.org, RunRow.state == RunState.QUEUED)
    is_wanted = any(machine.provider in names for names in session.scalars(queued.limit(1000)))
    seconds = max(gpu_spec_of(run).keep_seconds or 0, HANDOVER_SECONDS if is_wanted else 0)
    budget = Budget.of(run, now)
    if room := budget.room(machine.hourly_usd, machine.billing_seconds):
        to_end = budget.reserve(machine.hourly_usd).to_end
        seconds = min(seconds, room.seconds + ledger.paid_ahead(machine, now) - to_end)
    # No token may come back to life.
    if seconds < 1 or session.scalar(select(AttemptRow.id).where(AttemptRow.token_hash == next_token_hash)):
        return
    machine.kept_until = now + timedelta(seconds=seconds)
    machine.next_token_hash = next_token_hash
    more = ledger.bill(machine, machine.kept_until).cost_usd - ledger.bill(machine, now).cost_usd
    text = f"Its machine waits up to {duration(seconds)} for the next run, at this run's cost: at most {dollars(more)}"
    history.log(session, run, "info", text)


def is_kept(kept_until: datetime | None, now: datetime) -> bool:
    """Beyond the longest time, the clock was set back."""
    return kept_until is not None and 0 < (kept_until - now).total_seconds() <= LONGEST_KEEP_SECONDS


def evict(session: Session, machine: MachineRow, why: str) -> None:
    """From then on it is ended like any other. Its run must be locked."""
    if machine.kept_until:
        machine.kept_until = machine.next_token_hash = machine.polled_at = None
        history.log(session, machine.attempt.run, "detail", f"Its machine has left the warm pool: {why}")


def next_attempt(session: Session, token_hash: str, now: datetime) -> NextAttempt:
    """Whether a warm machine has been given a run, or else how long it stays."""
    if session.scalar(select(AttemptRow.id).where(AttemptRow.token_hash == token_hash, LIVE)):
        return NextAttempt(is_ready=True)
    until = session.scalar(select(MachineRow.kept_until).where(MachineRow.next_token_hash == token_hash))
    if not until or not is_kept(until, now):
        raise RefusedError("this token belongs to no attempt that is still going on, and to no machine that is kept")
    return NextAttempt(is_ready=False, kept_seconds=(until - now).total_seconds())


def note_poll(plane: ControlPlane, token_hash: str) -> None:
    """A worker polls only once it has cleared its machine."""
    with plane.sessions.begin() as session:
        kept = update(MachineRow).where(MachineRow.next_token_hash == token_hash)
        session.execute(kept.values(polled_at=plane.clock()))
