"""Shares each host's bill out among its deployments, and takes down one that is about to reach its cost cap."""

from datetime import datetime, timedelta

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from flash.core.deployments import DeploymentState as State
from flash.core.events import PATIENCE_SECONDS
from flash.core.machines import PROVIDERS
from flash.core.states import AttemptState, Reason
from flash.core.wire import JobKind
from flash.core.wording import dollars
from flash.server.billing import ledger
from flash.server.billing.caps import END_SECONDS
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import DeploymentRow, lock_deployments
from flash.server.db.tables.runs import OPEN, AttemptRow, MachineRow, RunRow, lock_run
from flash.server.periodic import IntervalTimer, contained
from flash.server.runs import history, lifecycle

EVERY_SECONDS = 5
# Kept back from a cap for the requests that are under way.
FINISH_SECONDS = 60
# A machine's last charge is known only once it is gone.
_JUST_ENDED = timedelta(minutes=1)
_UNTIL_LISTED = timedelta(minutes=1)


class DeploymentCaps:
    """Looks at the hosts that have paid machines."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._interval = IntervalTimer(plane.clock)

    def step(self, listening_since: datetime) -> None:
        if not self._interval.has_passed(EVERY_SECONDS):
            return
        self._interval.restart()
        is_billing = or_(OPEN, MachineRow.ended_at > self._plane.clock() - _JUST_ENDED)
        paid = select(RunRow.id, RunRow.org).select_from(MachineRow).join(AttemptRow).join(RunRow)
        paid = paid.where(is_billing, MachineRow.hourly_usd > 0, RunRow.kind == JobKind.SERVING)
        with self._plane.reads.begin() as session:
            hosts = session.execute(paid.distinct()).all()
        for host_id, org in hosts:
            with contained(host_id), self._plane.sessions.begin() as session:
                lock_deployments(session, org)
                host = lock_run(session, host_id)
                if not self._may_have_ended_itself(host.attempts[-1], listening_since):
                    _check(session, host, self._plane.clock())

    def _may_have_ended_itself(self, attempt: AttemptRow, listening_since: datetime) -> bool:
        """While the server was away. A listing is about to tell, and to date the end of its bill."""
        now = self._plane.clock()
        provider = attempt.machine.provider
        back_since = max(listening_since, self._plane.forwards.offline_at.get(provider, listening_since))
        is_silent = (
            attempt.state is AttemptState.RUNNING and (now - attempt.heard_at).total_seconds() > PATIENCE_SECONDS
        )
        return is_silent and PROVIDERS[provider].ends_itself and now - back_since < _UNTIL_LISTED


def _check(session: Session, host: RunRow, now: datetime) -> None:
    attempt = host.attempts[-1]
    on_host = select(DeploymentRow).where(DeploymentRow.host_id == host.id)
    placed = session.scalars(on_host.where(DeploymentRow.placed)).all()
    # A host that is being given back is paid for by the one that it served last.
    payers = placed or session.scalars(on_host.order_by(DeploymentRow.used_at.desc()).limit(1)).all()
    billed = sum(ledger.bill(attempt.machine, now).cost_usd for attempt in host.attempts)
    for row in payers:
        row.cost_usd += (billed - host.apportioned_usd) / len(payers)
    host.apportioned_usd = billed

    to_end = END_SECONDS + EVERY_SECONDS + attempt.machine.billing_seconds
    for row in (one for one in payers if one.max_cost_usd and attempt.machine.hourly_usd):
        # At the whole rate, since the others may leave at any moment.
        seconds_left = (row.max_cost_usd - row.cost_usd) / attempt.machine.hourly_usd * 3600
        if seconds_left <= to_end + FINISH_SECONDS and (row.state is State.READY or row.state.is_pending):
            _take_down(session, row, host)
        if seconds_left <= to_end and not placed and attempt.stop_asked_at and attempt.state is not AttemptState.ENDED:
            lifecycle.end_attempt(session, attempt, Reason.CANCELLED, "", now)


def _take_down(session: Session, row: DeploymentRow, host: RunRow) -> None:
    why = f"it was taken down to keep its cap of {dollars(row.max_cost_usd)}"
    again = f"flash models deploy {row.checkpoint} --name {row.name} --max-cost-usd USD"
    row.end(State.FAILED, f"{why}; `{again}` counts from zero again")
    history.log(session, host, "warning", f"`{row.name}`: {why}")
