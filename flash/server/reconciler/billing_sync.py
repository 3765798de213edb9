"""Corrects the ledger by what a cloud's billing API says of machines that are gone."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import Session

from flash.core.states import MachineState
from flash.core.wording import dollars
from flash.providers.base import BillingApi, Provider, ProviderError
from flash.server.billing import ledger
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import ChargeRow, MachineRow, lock_machine
from flash.server.periodic import IntervalTimer, contained
from flash.server.runs import history

EVERY_SECONDS = 600
# How long after its end a machine is looked up. Bills lag, so only the last look may lower its cost.
LOOK_AFTER = (timedelta(hours=2), timedelta(hours=26))
# An embedded server may not run for weeks.
OLDEST = timedelta(days=30)
# The same thread ends this provider's machines, so it must not be held up for long.
AT_ONCE = 200
WORTH_TELLING_USD = 0.01

logger = logging.getLogger(__name__)


class BillingSync:
    """Asks one provider, and only while one of its machines is due."""

    def __init__(self, plane: ControlPlane, provider: Provider) -> None:
        self._plane = plane
        self._provider = provider
        self._here = MachineRow.provider == provider.name
        self._interval = IntervalTimer(plane.clock)

    def step(self) -> None:
        if not self._interval.has_passed(EVERY_SECONDS):
            return
        if not isinstance(self._provider, BillingApi):
            return self._interval.restart()
        now = self._plane.clock()
        with self._plane.reads.begin() as session:
            due = select(MachineRow).where(self._here, _is_due(now)).order_by(MachineRow.ended_at).limit(AT_ONCE)
            groups = {self._rows_of_rental(session, machine) for machine in session.scalars(due).all()}
            since = min((session.get_one(MachineRow, name).created_at for one in groups for name in one), default=None)
        try:
            billed = self._provider.billed(since, now) if since else {}
        except ProviderError as error:
            if self._interval.back_off() == 1:
                logger.warning("could not read the bill of %s: %s", self._provider.name, error)
            return
        self._interval.restart()
        for names in groups:
            with contained(names[0]), self._plane.sessions.begin() as session:
                _correct(session, [lock_machine(session, name) for name in names], billed, now)

    def _rows_of_rental(self, session: Session, machine: MachineRow) -> tuple[str, ...]:
        """A machine that went through the warm pool has a row for each run, and one line in the cloud's bill."""
        same = MachineRow.charges.any(ChargeRow.instance.in_(_instances([machine])))
        during = MachineRow.ended_at.is_(None) | (MachineRow.ended_at > machine.created_at - OLDEST)
        rows = select(MachineRow.name).where(self._here, MachineRow.org == machine.org, during, same)
        return tuple(sorted({machine.name, *session.scalars(rows)}))


def _is_due(now: datetime) -> ColumnElement[bool]:
    looks = [(MachineRow.billing_checks == n) & (MachineRow.ended_at <= now - lag) for n, lag in enumerate(LOOK_AFTER)]
    return (MachineRow.ended_at > now - OLDEST) & or_(*looks)


def _instances(machines: Sequence[MachineRow]) -> set[str]:
    return {charge.instance for machine in machines for charge in machine.charges if charge.instance}


def _correct(session: Session, machines: list[MachineRow], billed: Mapping[str, float], now: datetime) -> None:
    """A machine that the bill leaves out keeps its cost: that it was free is the less likely reason."""
    last_end = max(machine.ended_at or now for machine in machines)
    looks = sum(now - last_end >= lag for lag in LOOK_AFTER)
    if not looks or any(machine.state is not MachineState.GONE for machine in machines):
        return
    for machine in machines:
        machine.billing_checks = looks
    found = [billed[instance] for instance in _instances(machines) if instance in billed]
    usd = max(sum(found), 0)
    before = [ledger.bill(machine, now).cost_usd for machine in machines]
    if not found or (usd < sum(before) and looks < len(LOOK_AFTER)):
        return
    ledger.reconcile(machines, usd, now)
    for machine, estimated in zip(machines, before, strict=True):
        run = machine.attempt.run
        cost = ledger.bill(machine, now).cost_usd
        if abs(cost - estimated) >= WORTH_TELLING_USD and not run.deleted_at:
            told = f"{machine.provider} has billed {dollars(cost)} for attempt {machine.attempt.number}"
            history.log(session, run, "info", f"{told}, which was counted as {dollars(estimated)}")
