"""Starts machines again that stopped themselves while the server was away, so that they hand over their work."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy.orm import Session

from flash.core.errors import first_line
from flash.core.events import LONGEST_OFFLINE_SECONDS, PARKING_SECONDS, PATIENCE_SECONDS
from flash.core.states import AttemptState, Reason
from flash.core.wording import dollars, duration
from flash.providers.base import Machine, Provider, Restartable
from flash.server.billing import ledger
from flash.server.billing.caps import END_SECONDS
from flash.server.billing.offline import may_park
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import AttemptRow, MachineRow, lock_machine
from flash.server.periodic import IntervalTimer
from flash.server.runs import history

RESTART_INTERVAL_SECONDS = 30
# A spot machine looks the same when it has been outbid, so it is waited for less long.
SPOT_WAIT_SECONDS = 1800
# How long it may run until its worker reports, which follows an installation, and until all has arrived.
START_SECONDS = 900
HAND_OVER_SECONDS = 3600


def note_if_parked(session: Session, machine: MachineRow, listed: Machine, now: datetime) -> bool:
    """Whether it has stopped itself. No listing says who stopped a machine, so this goes by its worker's silence."""
    attempt = machine.attempt
    if not (
        listed.is_stopped and attempt.offline_until and attempt.state is AttemptState.RUNNING and may_park(attempt)
    ):
        return False
    if machine.parked_at:
        return True
    has_reached_cap = now + timedelta(seconds=END_SECONDS) >= attempt.offline_until
    if not has_reached_cap and (now - attempt.heard_at).total_seconds() < PATIENCE_SECONDS:
        return False
    machine.parked_at = now
    ledger.date_parking(machine, max(attempt.offline_until, attempt.heard_at) + timedelta(seconds=PARKING_SECONDS))
    text = "Its machine stopped itself while the server was away, and is started again to hand over what it has"
    history.log(session, attempt.run, "info", text)
    return True


def overdue(attempt: AttemptRow, since: datetime, now: datetime) -> tuple[Reason, str] | None:
    """Why a parked machine is given up, if it is. The server has been there for it `since` then."""
    machine = attempt.machine
    paid_seconds = ledger.running_seconds(machine, since, now)
    allowed = HAND_OVER_SECONDS if attempt.heard_at > since else START_SECONDS
    if paid_seconds > allowed:
        return Reason.WORKER_LOST, f"its stopped machine started, but did not hand over within {duration(allowed)}"
    allowed = SPOT_WAIT_SECONDS if machine.placed.offer.spot else LONGEST_OFFLINE_SECONDS
    if (now - since).total_seconds() - paid_seconds > allowed:
        return Reason.INTERRUPTED, f"its stopped machine did not start within {duration(allowed)}"
    return None


class Restarter:
    """Asks one provider to start its parked machines, until it does."""

    def __init__(self, plane: ControlPlane, provider: Provider) -> None:
        self._plane = plane
        self._provider = provider
        self._intervals: dict[str, IntervalTimer] = defaultdict(lambda: IntervalTimer(plane.clock))

    def restart(self, parked: Sequence[Machine]) -> None:
        """`parked` are all that the latest listing has shown."""
        for name in self._intervals.keys() - {machine.name for machine in parked}:
            del self._intervals[name]
        for machine in parked:
            interval = self._intervals[machine.name]
            if isinstance(self._provider, Restartable) and interval.has_passed(RESTART_INTERVAL_SECONDS):
                try:
                    self._provider.restart(machine)
                    interval.restart()
                except Exception as error:
                    if interval.back_off() == 1:
                        self._warn(machine, error)

    def _warn(self, machine: Machine, error: Exception) -> None:
        with self._plane.sessions.begin() as session:
            run = lock_machine(session, machine.name).attempt.run
            text = (
                f"its stopped machine does not start yet, as happens while another has its GPU: {first_line(error)}. "
                f"Flash keeps trying, and its disk costs {dollars(24 * (machine.hourly_usd or 0))} a day. "
                f"`flash runs cancel {run.id}` gives up what it holds"
            )
            history.log(session, run, "warning", text)
