"""Compares one provider's listing with the database: finds machines, notices lost ones, and closes those gone."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from flash.core.errors import first_line
from flash.core.machines import PROVIDERS
from flash.core.states import AttemptState, MachineState, Reason
from flash.providers.base import Machine, Provider
from flash.providers.registry import provider_class
from flash.server.billing import ledger
from flash.server.billing.offline import date_own_ending
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import KEPT, LIVE, OPEN, AttemptRow, ChargeRow, MachineRow, lock_machine
from flash.server.periodic import IntervalTimer, contained
from flash.server.placement.forwarding import keep_forwards, why_never_reached
from flash.server.reconciler.parking import Restarter, note_if_parked
from flash.server.runs import gangs, history, lifecycle, warm_pool

SWEEP_SECONDS = 600
_STEADY = (MachineRow.state == MachineState.UP) & MachineRow.missing_since.is_(None) & (LIVE | KEPT)
_WAS_LISTED = MachineRow.charges.any(ChargeRow.instance.is_not(None))

logger = logging.getLogger(__name__)


class MachineSync:
    """Lists one provider's machines, as often as there is reason to."""

    def __init__(self, plane: ControlPlane, provider: Provider) -> None:
        self._plane = plane
        self._provider = provider
        self._timeouts = provider_class(provider.name).timeouts
        self._here = MachineRow.provider == provider.name
        self._interval = IntervalTimer(plane.clock)
        self._in_use: bool | None = provider.name in plane.default_providers or None
        self._has_orphans = False
        self._restarter = Restarter(plane, provider)

    def step(self) -> list[Machine]:
        """Returns this server's orphans: machines that bear its id, of which the database knows nothing."""
        if not self._is_due():
            return []
        asked_at = self._plane.clock()
        try:
            listed = self._provider.machines()
        except Exception as error:  # It proves nothing, so nothing changes.
            self._note_failure(error)
            return []
        self._interval.restart()
        now = self._plane.clock()
        prefix = self._plane.machine_prefix
        by_name = defaultdict(list)
        for one in listed:
            by_name[one.name].append(one)
        known, changed = self._compare(by_name, prefix)
        parked = []
        for name in changed:
            with contained(name), self._plane.sessions.begin() as session:
                machine = lock_machine(session, name)
                found = by_name.get(name, [])
                ledger.record(machine, found, asked_at, now)
                if len(found) == 1 and note_if_parked(session, machine, found[0], now):
                    machine.problem = machine.missing_since = None
                    parked += found
                elif found:
                    _found(session, machine, found, now)
                else:
                    self._missing(session, machine, now)
                machine.attempt.check_at = None  # Its rate may have changed.
        self._restarter.restart(parked)
        keep_forwards(self._plane, self._provider.name, listed)
        orphans = [one for one in listed if one.name.startswith(prefix) and one.name not in known]
        self._has_orphans = bool(orphans)
        return [one for one in orphans if one.state != "ending"]

    def _compare(self, listed: Mapping[str, list[Machine]], prefix: str) -> tuple[set[str], list[str]]:
        """The names that have rows, and those to be looked at. Most machines just run on, and cost no transaction."""
        is_calm = _STEADY & MachineRow.problem.is_(None) & AttemptRow.message.is_(None)
        facts = select(MachineRow.name, is_calm, ChargeRow.instance, ChargeRow.hourly_usd, MachineRow.hourly_usd)
        running = (ChargeRow.machine_name == MachineRow.name) & ChargeRow.ended_at.is_(None)
        query = facts.join(AttemptRow).outerjoin(ChargeRow, running).where(self._here, OPEN)
        recorded = defaultdict(list)
        with self._plane.reads.begin() as session:
            for name, *charge in session.execute(query.order_by(AttemptRow.id)):
                recorded[name].append(charge)
            others = [name for name in listed if name.startswith(prefix) and name not in recorded]
            closed = select(MachineRow.name).where(self._here, MachineRow.name.in_(others))
            back = session.scalars(closed).all() if others else []

        def is_unchanged(name: str) -> bool:
            found = listed.get(name, [])
            if len(found) != 1 or found[0].state != "running":
                return False
            rate = recorded[name][0][-1] if found[0].hourly_usd is None else found[0].hourly_usd
            return recorded[name] == [[True, found[0].id, rate, rate]]

        return {*recorded, *back}, [*(name for name in recorded if not is_unchanged(name)), *back]

    def _is_due(self) -> bool:
        if not self._interval.has_passed(self._timeouts.min_interval):
            return False
        here = select(MachineRow.name).where(self._here).limit(1)
        with self._plane.reads.begin() as session:
            is_open = bool(session.scalar(here.where(OPEN)))
            if self._in_use is None:  # A cloud whose key merely lies in the shell is never called.
                self._in_use = bool(session.scalar(here))
            self._in_use |= is_open
            if not is_open and not self._has_orphans:
                return self._in_use and self._interval.has_passed(SWEEP_SECONDS)
            unsteady = here.join(AttemptRow).where(OPEN, ~(_STEADY & _WAS_LISTED))
            return self._interval.has_passed(self._timeouts.poll_interval) or bool(session.scalar(unsteady))

    def _note_failure(self, error: Exception) -> None:
        self._plane.forwards.offline_at[self._provider.name] = self._plane.clock()
        if self._interval.back_off() == 1:
            logger.warning("could not list the machines of %s: %s", self._provider.name, error)
        problem = f"{self._provider.name} does not list its machines: {first_line(error)}"
        with self._plane.sessions.begin() as session:
            session.execute(update(MachineRow).where(self._here, OPEN).values(problem=problem))

    def _missing(self, session: Session, machine: MachineRow, now: datetime) -> None:
        attempt = machine.attempt
        machine.problem = None
        date_own_ending(machine, now)
        since = machine.missing_since = machine.missing_since or now
        if attempt.state is AttemptState.RUNNING and self._timeouts.recheck:
            since = max(since, attempt.heard_at)  # A worker that reports has a machine, whatever the listing says.
            ledger.extend(machine, attempt.heard_at)
        proof = self._timeouts.recheck if ledger.was_listed(machine) else self._timeouts.settle
        if machine.state is not MachineState.ENDING and (now - since).total_seconds() < proof:
            return
        existed = machine.state is not MachineState.REQUESTED or attempt.heard_at > attempt.started_at
        if not existed:
            machine.charges.clear()
        if attempt.state is not AttemptState.ENDED:
            never = f"its machine did not start ({attempt.message or 'the server was stopped'})"
            reason, message = _loss(attempt, "it is no longer listed") if existed else (Reason.LAUNCH_FAILED, never)
            if why := why_never_reached(self._plane, attempt):  # So it has ended itself.
                reason, message = Reason.UNREACHABLE, why
            lifecycle.end_attempt(session, attempt, reason, message, now)
        warm_pool.evict(session, machine, "it is no longer listed")
        machine.state = MachineState.GONE
        machine.ssh_client_key = None
        machine.reason = attempt.reason
        machine.ended_at = now
        machine.cost_usd = ledger.bill(machine, now).cost_usd


def note_stranded(plane: ControlPlane) -> None:
    """Speaks up for the machines of providers that this server was started without."""
    unseen = select(MachineRow.name, MachineRow.provider, MachineRow.problem)
    with plane.reads.begin() as session:
        machines = session.execute(unseen.where(OPEN, MachineRow.provider.not_in(plane.providers))).all()
    for name, provider, known in machines:
        plane.forwards.offline_at[provider] = plane.clock()  # Its worker is not lost for being unheard meanwhile.
        problem = f"it cannot be watched or ended, since {plane.why_unconfigured(provider)}"
        if problem != known:
            with plane.sessions.begin() as session:
                machine = lock_machine(session, name)
                machine.problem = problem
                history.log(session, machine.attempt.run, "warning", f"{name}: {problem}")


def _found(session: Session, machine: MachineRow, found: list[Machine], now: datetime) -> None:
    attempt = machine.attempt
    alive = [one for one in found if one.state != "ending"]
    # Also one that was closed: it is billed again, and ended again.
    machine.state = MachineState.UP if alive else MachineState.ENDING
    machine.missing_since = machine.ended_at = machine.cost_usd = None
    if attempt.state is AttemptState.ENDED:
        if len(found) > 1 or found[0].state in ("failed", "ending"):
            warm_pool.evict(session, machine, found[0].detail or "it has stopped")
        elif machine.kept_until:
            machine.problem = None
        return
    machine.problem = attempt.message = None
    if len(found) > 1:  # Their workers would share one token.
        lifecycle.end_attempt(session, attempt, Reason.LAUNCH_FAILED, f"{machine.provider} made its machine twice", now)
    elif found[0].state in ("failed", "ending"):
        gangs.note_failed_node(attempt, found[0].failed_node)
        reason, message = _loss(attempt, found[0].detail or "it has stopped")
        lifecycle.end_attempt(session, attempt, reason, message, now)


def _loss(attempt: AttemptRow, detail: str) -> tuple[Reason, str]:
    provider = attempt.machine.provider
    if PROVIDERS[provider].is_local:
        return Reason.WORKER_LOST, "its worker disappeared (server.log, in the data folder, may say why)"
    if attempt.state is AttemptState.STARTING:
        return Reason.LAUNCH_FAILED, f"its machine at {provider} failed to start ({detail})"
    reason = Reason.INTERRUPTED if PROVIDERS[provider].is_cloud else Reason.WORKER_LOST
    return reason, f"its machine at {provider} was lost ({detail})"
