"""What each organisation has in use and has spent this month, against its limits."""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, and_, func, or_, select
from sqlalchemy.orm import Session

from flash.core.machines import Offer, Placement
from flash.core.wording import counted, dollars
from flash.providers.registry import cold_start_seconds
from flash.server.billing import ledger
from flash.server.db.tables.accounts import OrgRow
from flash.server.db.tables.runs import OPEN, ChargeRow, MachineRow

# A machine is rented only if the budget pays for its start and this long besides, with those that run already.
WORTHWHILE_SECONDS = 180


@dataclass(frozen=True)
class Quota:
    """An organisation's limits, and its use of them."""

    org: str
    max_gpus: int | None = None
    budget_usd: float | None = None
    gpus: int = 0
    """In use. A run on a CPU counts as one."""
    hourly_usd: float = 0
    spent_usd: float = 0
    """Reckoned only where there is a budget."""
    served_at: datetime | None = None

    @classmethod
    def of(cls, session: Session, org: OrgRow, now: datetime) -> "Quota":
        totals = select(func.sum(MachineRow.cards), func.sum(MachineRow.hourly_usd))
        gpus, rate = session.execute(totals.where(OPEN, MachineRow.org == org.name)).one()
        spent = spent_this_month(session, org.name, now) if org.monthly_budget_usd is not None else 0
        return cls(org.name, org.max_gpus, org.monthly_budget_usd, gpus or 0, rate or 0, spent, org.served_at)

    @property
    def fair_share(self) -> tuple[int, datetime]:
        """The lowest goes first: who has the least, and of those, who has waited the longest for a machine."""
        return self.gpus, self.served_at or datetime.min.replace(tzinfo=UTC)

    @property
    def is_full(self) -> bool:
        return self.max_gpus is not None and self.gpus >= self.max_gpus

    def seconds_left(self, more_hourly_usd: float = 0) -> float:
        rate = self.hourly_usd + more_hourly_usd
        if self.budget_usd is None or not rate:
            return math.inf
        return (self.budget_usd - self.spent_usd) / rate * 3600

    def adding(self, offer: Offer) -> "Quota":
        return replace(self, gpus=self.gpus + offer.count, hourly_usd=self.hourly_usd + offer.hourly_usd)

    def without(self, offer: Offer) -> "Quota":
        return replace(self, gpus=self.gpus - offer.count, hourly_usd=self.hourly_usd - offer.hourly_usd)

    def allows(self, placement: Placement) -> bool:
        return self.has_room(placement) and self.can_pay(placement)

    def has_room(self, placement: Placement) -> bool:
        return self.max_gpus is None or self.gpus + placement.offer.count <= self.max_gpus

    def can_pay(self, placement: Placement) -> bool:
        offer = placement.offer
        needed = cold_start_seconds(offer.provider) + 2 * (placement.step_seconds or 0) + WORTHWHILE_SECONDS
        return not offer.hourly_usd or self.seconds_left(offer.hourly_usd) > needed

    def why_no_room(self) -> str:
        return f"`{self.org}` may use {counted(self.max_gpus or 0, 'GPU')} at once, and has {self.gpus} in use"

    def why_no_money(self) -> str:
        return (
            f"`{self.org}` has spent {dollars(self.spent_usd)} of its monthly budget of "
            f"{dollars(self.budget_usd or 0)}, which leaves too little for this run"
        )


def month_of(now: datetime) -> tuple[datetime, datetime]:
    """Its beginning and its end."""
    end = datetime(now.year + now.month // 12, now.month % 12 + 1, 1, tzinfo=UTC)
    return datetime(now.year, now.month, 1, tzinfo=UTC), end


def spent_this_month(session: Session, org: str, now: datetime) -> float:
    """As `billed_this_month`, but without the rest of the billing unit that an open machine has begun."""
    start = month_of(now)[0]
    own = MachineRow.org == org
    spent = _cost_of_closed(session, own, start, now)
    charges = select(ChargeRow.hourly_usd, ChargeRow.began_at, ChargeRow.ended_at).join(MachineRow).where(OPEN, own)
    for rate, began, ended in session.execute(charges):
        spent += rate * max(((ended or now) - max(began, start)).total_seconds(), 0) / 3600
    return spent


def billed_this_month(session: Session, org: str, now: datetime, *only: ColumnElement[bool]) -> float:
    """The sum of its machines' bills since the month began. It is the figure that users are shown."""
    start = month_of(now)[0]
    machines = and_(MachineRow.org == org, *only)
    still_open = session.scalars(select(MachineRow).where(OPEN, machines)).all()
    of_open = sum(ledger.bill(machine, now, start).cost_usd for machine in still_open)
    return _cost_of_closed(session, machines, start, now) + of_open


def _cost_of_closed(session: Session, machines: ColumnElement[bool], start: datetime, now: datetime) -> float:
    closed = (machines, MachineRow.ended_at >= start)
    spent = session.scalar(select(func.sum(MachineRow.cost_usd)).where(*closed, MachineRow.created_at >= start)) or 0.0
    unsummed = select(MachineRow).where(*closed, or_(MachineRow.created_at < start, MachineRow.cost_usd.is_(None)))
    return spent + sum(ledger.bill(machine, now, start).cost_usd for machine in session.scalars(unsummed))
