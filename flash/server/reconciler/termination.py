"""Ends the machines of attempts that are over, and orphans. Only a later listing closes their rows."""

import logging
from collections import defaultdict

from sqlalchemy import select

from flash.core.errors import first_line
from flash.core.states import AttemptState, MachineState
from flash.providers.base import Machine, Provider
from flash.providers.registry import provider_class
from flash.server.billing import ledger
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import AttemptRow, ChargeRow, MachineRow, lock_machine
from flash.server.periodic import IntervalTimer
from flash.server.runs import warm_pool

logger = logging.getLogger(__name__)


class Terminator:
    """Terminates one provider's machines, and backs off from each that it cannot."""

    def __init__(self, plane: ControlPlane, provider: Provider) -> None:
        self._plane = plane
        self._provider = provider
        self._intervals: dict[str, IntervalTimer] = defaultdict(lambda: IntervalTimer(plane.clock))

    def step(self) -> None:
        """It goes by the ids in the ledger, so that machines are ended also while listings fail."""
        unwanted = (
            select(MachineRow.name, ChargeRow.instance, MachineRow.kept_until)
            .join(AttemptRow)
            .join(ChargeRow)
            .where(MachineRow.provider == self._provider.name, MachineRow.state == MachineState.UP)
            .where(AttemptRow.state == AttemptState.ENDED)
            .where(ChargeRow.instance.is_not(None), ChargeRow.ended_at.is_(None))
            .order_by(AttemptRow.id, ChargeRow.instance)
        )
        with self._plane.reads.begin() as session:
            rows = session.execute(unwanted).all()
        machines = [
            Machine(name, str(instance), "running")
            for name, instance, kept_until in rows
            if not kept_until or (not warm_pool.is_kept(kept_until, self._plane.clock()) and self._evict(name))
        ]
        for instance in self._intervals.keys() - {machine.id for machine in machines}:
            del self._intervals[instance]
        for machine in machines:
            if self._intervals[machine.id].has_passed(provider_class(self._provider.name).timeouts.min_interval):
                self._record(machine, self._terminate(machine))

    def sweep(self, orphans: list[Machine]) -> None:
        for machine in orphans:
            logger.warning("ending %s at %s: it has this server's id, and no run", machine.name, self._provider.name)
            self._terminate(machine)

    def _evict(self, name: str) -> bool:
        """Committed first, so that no run is given a machine that is being ended."""
        with self._plane.sessions.begin() as session:
            machine = lock_machine(session, name)
            is_in_use = machine.attempt.state is not AttemptState.ENDED
            if is_in_use or warm_pool.is_kept(machine.kept_until, self._plane.clock()):
                return False
            warm_pool.evict(session, machine, "its time is up")
            return True

    def _terminate(self, machine: Machine) -> str | None:
        """Returns what went wrong."""
        try:
            self._provider.terminate(machine)
        except Exception as error:
            if self._intervals[machine.id].back_off() == 1:
                logger.warning("could not end %s; it stays open and will be tried again: %s", machine.name, error)
            return f"{self._provider.name} has not ended it: {first_line(error)}"
        return None

    def _record(self, machine: Machine, problem: str | None) -> None:
        now = self._plane.clock()
        with self._plane.sessions.begin() as session:
            row = lock_machine(session, machine.name)
            row.problem = problem
            if problem is None:
                ledger.stop(row, machine.id, now)
            if not ledger.running(row):
                row.state = MachineState.ENDING
