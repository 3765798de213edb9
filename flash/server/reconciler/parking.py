"""Starts machines again that stopped themselves while the server was away, so that they hand over their work."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from flash.core.errors import first_line
from flash.core.events import LONGEST_OFFLINE_SECONDS, PARKING_SECONDS, PATIENCE_SECONDS
from flash.core.states import AttemptState, Reason
from flash.core.wording import dollars, duration
from flash.plan.timeline import BOOT_SECONDS
from flash.providers.base import Machine, Provider, Restartable
from flash.server.billing import ledger
from flash.server.billing.caps import END_SECONDS
from flash.server.billing.offline import could_have_parked, may_park
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import MachineRow, lock_machine
from flash.server.periodic import IntervalTimer
from flash.server.runs import history

RESTART_INTERVAL_SECONDS = 30
# A laptop wakes for moments in its sleep. A machine is started, or given up, only once the server has stayed this long.
AWAKE_SECONDS = 60
# The least that a start is waited for, and the most for a spot machine, which looks the same when it has been outbid.
SHORT_WAIT_SECONDS = 1800
# How long it may run in all, over any number of starts: each installs the worker again, and uploads.
HAND_OVER_SECONDS = 3600


def note_if_parked(session: Session, machine: MachineRow, listed: Machine, now: datetime) -> bool:
    """Whether it has stopped itself. No listing says who stopped a machine, so this goes by its worker's silence."""
    attempt = machine.attempt
    until = attempt.offline_until
    if not (listed.is_stopped and until and attempt.state is AttemptState.RUNNING and may_park(attempt)):
        return False
    if machine.parked_at:
        _date_later_stop(machine, now)
        return True
    if not (attempt.silent_since or could_have_parked(attempt, attempt.heard_at, now)):
        return False
    latest = max(until, attempt.heard_at) + timedelta(seconds=PARKING_SECONDS)
    machine.parked_at = ledger.date_stop(machine, now, latest)
    text = "Its machine stopped itself while the server was away, and is started again to hand over what it has"
    history.log(session, attempt.run, "info", text)
    return True


def _date_later_stop(machine: MachineRow, now: datetime) -> None:
    """If the server left in mid hand-over, the worker waited for it as long as any does."""
    started_at = max(charge.began_at for charge in machine.charges if charge.hourly_usd >= machine.hourly_usd)
    waited_from = max(started_at + timedelta(seconds=BOOT_SECONDS), machine.attempt.heard_at)
    ledger.date_stop(machine, now, waited_from + timedelta(seconds=PATIENCE_SECONDS + END_SECONDS))


def overdue(machine: MachineRow, listening_since: datetime, now: datetime) -> tuple[Reason, str] | None:
    """Why a parked machine is given up, if it is."""
    assert machine.parked_at
    listened = (now - listening_since).total_seconds()
    if listened < AWAKE_SECONDS or machine.problem:  # No listing has yet said what it did meanwhile.
        return None
    if ledger.running_seconds(machine, machine.parked_at, now) > HAND_OVER_SECONDS:
        return (
            Reason.WORKER_LOST,
            f"its stopped machine started, but did not hand over in {duration(HAND_OVER_SECONDS)}",
        )
    allowed = SHORT_WAIT_SECONDS if machine.placed.offer.spot else LONGEST_OFFLINE_SECONDS
    is_stopped = all(charge.hourly_usd < machine.hourly_usd for charge in ledger.running(machine))
    if is_stopped and listened > SHORT_WAIT_SECONDS and (now - machine.parked_at).total_seconds() > allowed:
        return Reason.INTERRUPTED, f"its stopped machine did not start within {duration(allowed)}"
    return None


class Restarter:
    """Asks one provider to start its parked machines, until it does."""

    def __init__(self, plane: ControlPlane, provider: Provider) -> None:
        self._plane = plane
        self._provider = provider
        self._intervals: dict[str, IntervalTimer] = defaultdict(lambda: IntervalTimer(plane.clock))
        self._awake_since = self._listed_at = plane.clock()

    def restart(self, parked: Sequence[Machine]) -> None:
        """After each listing, with those that it has shown."""
        now = self._plane.clock()
        if (now - self._listed_at).total_seconds() > AWAKE_SECONDS:
            self._awake_since = now
        self._listed_at = now
        for name in self._intervals.keys() - {machine.name for machine in parked}:
            del self._intervals[name]
        if (now - self._awake_since).total_seconds() >= AWAKE_SECONDS:
            for machine in parked:
                if self._intervals[machine.name].has_passed(RESTART_INTERVAL_SECONDS):
                    self._start(machine)

    def _start(self, machine: Machine) -> None:
        assert isinstance(self._provider, Restartable)
        interval = self._intervals[machine.name]
        try:
            self._provider.restart(machine)
        except Exception as error:
            if interval.back_off() == 1:
                self._warn(machine, error)
            return
        interval.restart()
        with self._plane.sessions.begin() as session:
            ledger.restart(lock_machine(session, machine.name), self._plane.clock())

    def _warn(self, machine: Machine, error: Exception) -> None:
        with self._plane.sessions.begin() as session:
            run = lock_machine(session, machine.name).attempt.run
            text = (
                f"its stopped machine does not start yet, as happens while another has its GPU: {first_line(error)}. "
                f"Flash keeps trying, and its disk costs {dollars(24 * (machine.hourly_usd or 0))} a day. "
                f"`flash runs cancel {run.id}` gives up what it holds"
            )
            history.log(session, run, "warning", text)
