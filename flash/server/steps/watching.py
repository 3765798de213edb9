"""Compares one provider's listing with the database: finds machines, notices lost ones, and closes those gone."""

import logging
from datetime import datetime

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from flash.core.errors import first_line
from flash.core.machines import CLOUDS
from flash.core.states import AttemptState, MachineState, Reason
from flash.providers.base import Machine, Provider
from flash.server import ledger, lifecycle
from flash.server.plane import Plane
from flash.server.steps.pacing import Pace
from flash.server.tables import AttemptRow, ChargeRow, MachineRow
from flash.server.terms import terms

SWEEP_SECONDS = 600

logger = logging.getLogger(__name__)


class Watcher:
    def __init__(self, plane: Plane, provider: Provider) -> None:
        self._plane, self._provider, self._terms = plane, provider, terms(provider.name)
        self._here = MachineRow.provider == provider.name
        self._pace = Pace(plane.clock)
        self._in_use, self._has_orphans = provider.name in plane.default_providers, False

    def step(self) -> list[Machine]:
        """Returns this plane's orphans: machines that bear its id, of which the database knows nothing."""
        if not self._is_due():
            return []
        asked_at = self._plane.clock()
        try:
            listed = self._provider.machines()
        except Exception as error:  # It proves nothing, so nothing changes.
            self._note_failure(error)
            return []
        self._pace.succeeded()
        now, prefix = self._plane.clock(), self._plane.machine_prefix
        ours = {one.name for one in listed if one.name.startswith(prefix)}
        relevant = or_(MachineRow.state != MachineState.GONE, MachineRow.name.in_(ours))
        with self._plane.sessions.begin() as session:
            for machine in session.scalars(select(MachineRow).where(self._here, relevant)).all():
                ours.discard(machine.name)
                found = [one for one in listed if one.name == machine.name]
                ledger.record(machine, found, asked_at, now)
                if found:
                    _found(session, machine, found, now)
                else:
                    self._missing(session, machine, now)
        self._has_orphans = bool(ours)
        return [one for one in listed if one.name in ours and one.state != "ending"]

    def _is_due(self) -> bool:
        if not self._pace.allows(self._terms.pace):
            return False
        seen = MachineRow.missing_since.is_(None) & MachineRow.charges.any(ChargeRow.instance.is_not(None))
        states = select(MachineRow.state, seen, AttemptRow.state == AttemptState.ENDED).join(AttemptRow)
        with self._plane.sessions.begin() as session:
            rows = session.execute(states.where(self._here, MachineRow.state != MachineState.GONE)).all()
            # A cloud whose key merely lies in the shell is never called.
            self._in_use = self._in_use or bool(session.scalar(select(func.count()).where(self._here)))
        if not rows and not self._has_orphans:
            return self._in_use and self._pace.allows(SWEEP_SECONDS)
        steady = all(state is MachineState.UP and seen and not over for state, seen, over in rows)
        return not steady or self._pace.allows(self._terms.watch)

    def _note_failure(self, error: Exception) -> None:
        if self._pace.failed() == 1:
            logger.warning("could not list the machines of %s: %s", self._provider.name, error)
        with self._plane.sessions.begin() as session:
            for machine in session.scalars(select(MachineRow).where(self._here, MachineRow.state != MachineState.GONE)):
                machine.problem = f"{self._provider.name} does not list its machines: {first_line(error)}"

    def _missing(self, session: Session, machine: MachineRow, now: datetime) -> None:
        attempt, machine.problem = machine.attempt, None
        since = machine.missing_since = machine.missing_since or now
        if attempt.state is AttemptState.RUNNING and self._terms.recheck:
            since = max(since, attempt.heard_at)  # A worker that reports has a machine, whatever the listing says.
            ledger.extend(machine, attempt.heard_at)
        proof = self._terms.recheck if ledger.was_listed(machine) else self._terms.settle
        if machine.state is not MachineState.ENDING and (now - since).total_seconds() < proof:
            return
        existed = machine.state is not MachineState.REQUESTED or attempt.heard_at > attempt.started_at
        if not existed:
            machine.charges.clear()
        if attempt.state is not AttemptState.ENDED:
            never = Reason.LAUNCH_FAILED, f"its machine did not start ({attempt.message or 'the plane was stopped'})"
            lifecycle.end_attempt(session, attempt, *(_loss(attempt, "") if existed else never), now)
        machine.state, machine.reason, machine.ended_at = MachineState.GONE, attempt.reason, now


def _found(session: Session, machine: MachineRow, found: list[Machine], now: datetime) -> None:
    attempt, alive = machine.attempt, [one for one in found if one.state != "ending"]
    # Also one that was closed: it is billed again, and ended again.
    machine.state, machine.missing_since, machine.ended_at = (
        MachineState.UP if alive else MachineState.ENDING,
        None,
        None,
    )
    if attempt.state is AttemptState.ENDED:
        return
    machine.problem = attempt.message = None
    if len(found) > 1:  # Their workers would share one token.
        lifecycle.end_attempt(session, attempt, Reason.LAUNCH_FAILED, f"{machine.provider} made its machine twice", now)
    elif found[0].state in ("failed", "ending"):
        lifecycle.end_attempt(session, attempt, *_loss(attempt, found[0].detail or "it has stopped"), now)


def _loss(attempt: AttemptRow, detail: str) -> tuple[Reason, str]:
    provider = attempt.machine.provider
    if provider == "local":
        return Reason.WORKER_LOST, "its worker disappeared (the plane's server.log may say why)"
    detail = detail or "it is no longer listed"
    if attempt.state is AttemptState.STARTING:
        return Reason.LAUNCH_FAILED, f"its machine at {provider} failed to start ({detail})"
    reason = Reason.INTERRUPTED if provider in CLOUDS else Reason.WORKER_LOST
    return reason, f"its machine at {provider} was lost ({detail})"
