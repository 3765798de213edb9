"""What machines have cost, and which are open now."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, joinedload

from flash.core.wire import Bill, CurrentUsage, GpuTotal, JobKind, Month, OpenMachine, RunTotal, Usage
from flash.server.accounts.keys import find_org
from flash.server.api.auth import Reader, ThePlane, authenticated_router
from flash.server.billing import ledger
from flash.server.billing.quotas import billed_this_month, month_of
from flash.server.db.tables.runs import OPEN, AttemptRow, MachineRow, RunRow

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
_SERVES = MachineRow.attempt.has(AttemptRow.run.has(RunRow.kind == JobKind.SERVING))
_MACHINES = select(MachineRow, _SERVES).options(joinedload(MachineRow.attempt)).order_by(MachineRow.created_at)

router = authenticated_router("/usage")


@router.get("")
def get_usage(plane: ThePlane, caller: Reader, since: datetime | None = None) -> Usage:
    """The bill. A machine that was running at `since` counts from then on. A time without a zone is in UTC."""
    since = since and since.replace(tzinfo=since.tzinfo or UTC)
    now = plane.clock()
    by_gpu = defaultdict(list)
    by_run = defaultdict(list)
    hosts: dict[str, None] = {}
    machines = _MACHINES.where(MachineRow.org == caller.org)
    if since and since > _LONG_AGO:  # A time at the calendar's edge cannot be given in UTC.
        machines = machines.where(or_(OPEN, MachineRow.ended_at > min(since, now)))
    with plane.reads.begin() as session:
        current = _current(session, caller.org, now)
        for machine, serves in session.execute(machines.execution_options(yield_per=500)):
            bill = ledger.bill(machine, now, since)
            if bill.seconds:
                by_gpu[bill.provider, bill.gpu, bill.count].append(bill)
                by_run[machine.attempt.run_id].append(bill)
                if serves:
                    hosts[machine.attempt.run_id] = None
    return Usage(
        since=since,
        by_gpu=[GpuTotal(provider=p, gpu=gpu, count=n, **_total(bills)) for (p, gpu, n), bills in by_gpu.items()],
        by_run=[RunTotal(run=run, **_total(bills)) for run, bills in by_run.items()],
        open_machines=current.open_machines,
        hosts=list(hosts),
        reconciled_usd=sum(bill.cost_usd for bills in by_run.values() for bill in bills if bill.is_reconciled),
        month=current.month,
        **_total([bill for bills in by_run.values() for bill in bills]),
    )


@router.get("/current")
def get_current_usage(plane: ThePlane, caller: Reader) -> CurrentUsage:
    """This month's spend and the open machines, without adding up the whole ledger."""
    with plane.reads.begin() as session:
        return _current(session, caller.org, plane.clock())


def _current(session: Session, org: str, now: datetime) -> CurrentUsage:
    month = Month(
        since=month_of(now)[0],
        cost_usd=billed_this_month(session, org, now),
        serving_usd=billed_this_month(session, org, now, _SERVES),
        budget_usd=find_org(session, org).monthly_budget_usd,
    )
    open_machines = []
    for machine, serves in session.execute(_MACHINES.where(MachineRow.org == org, OPEN)):
        facts = {name: getattr(machine, name) for name in ("name", "state", "created_at", "problem", "kept_until")}
        bill = ledger.bill(machine, now).model_dump()
        open_machines.append(OpenMachine(run=machine.attempt.run_id, serves=serves, **facts, **bill))
    return CurrentUsage(month=month, open_machines=open_machines)


def _total(bills: list[Bill]) -> dict[str, Any]:
    seconds = sum(bill.seconds for bill in bills)
    usd = sum(bill.cost_usd for bill in bills)
    return {"machines": len(bills), "seconds": seconds, "cost_usd": usd}
