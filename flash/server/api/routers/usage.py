"""What machines have cost, and which are open now."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, joinedload

from flash.core.states import MachineState
from flash.core.wire import Bill, GpuTotal, JobKind, Month, OpenMachine, RunTotal, Usage
from flash.server.accounts.keys import find_org
from flash.server.api.auth import Reader, ThePlane, gated_router
from flash.server.billing import ledger
from flash.server.billing.quotas import billed_this_month, month_of
from flash.server.db.tables.runs import OPEN, AttemptRow, MachineRow, RunRow

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
_SERVES = MachineRow.attempt.has(AttemptRow.run.has(RunRow.kind == JobKind.SERVING))

router = gated_router("/usage")


@router.get("")
def get_usage(plane: ThePlane, caller: Reader, since: datetime | None = None) -> Usage:
    """A machine that was running at `since` counts from then on. A time without a zone is in UTC."""
    since = since and since.replace(tzinfo=since.tzinfo or UTC)
    now = plane.clock()
    by_gpu = defaultdict(list)
    by_run = defaultdict(list)
    open_machines = []
    hosts: dict[str, None] = {}
    own = select(MachineRow, _SERVES).where(MachineRow.org == caller.org).options(joinedload(MachineRow.attempt))
    if since and since > _LONG_AGO:  # A time at the calendar's edge cannot be given in UTC.
        own = own.where(or_(OPEN, MachineRow.ended_at > min(since, now)))
    oldest_first = own.order_by(MachineRow.created_at).execution_options(yield_per=500)
    with plane.reads.begin() as session:
        month = _month(session, caller.org, now)
        for machine, serves in session.execute(oldest_first):
            if (bill := ledger.bill(machine, now, since)).seconds:
                by_gpu[bill.provider, bill.gpu, bill.count].append(bill)
                by_run[machine.attempt.run_id].append(bill)
                if serves:
                    hosts[machine.attempt.run_id] = None
            if machine.state is not MachineState.GONE:
                facts = {
                    name: getattr(machine, name) for name in ("name", "state", "created_at", "problem", "kept_until")
                }
                whole = ledger.bill(machine, now).model_dump()
                open_machines.append(OpenMachine(run=machine.attempt.run_id, serves=serves, **facts, **whole))
    return Usage(
        since=since,
        by_gpu=[GpuTotal(provider=p, gpu=gpu, count=n, **_total(bills)) for (p, gpu, n), bills in by_gpu.items()],
        by_run=[RunTotal(run=run, **_total(bills)) for run, bills in by_run.items()],
        open_machines=open_machines,
        hosts=list(hosts),
        month=month,
        **_total([bill for bills in by_run.values() for bill in bills]),
    )


def _month(session: Session, org: str, now: datetime) -> Month:
    return Month(
        since=month_of(now)[0],
        cost_usd=billed_this_month(session, org, now),
        serving_usd=billed_this_month(session, org, now, _SERVES),
        budget_usd=find_org(session, org).monthly_budget_usd,
    )


def _total(bills: list[Bill]) -> dict[str, Any]:
    seconds = sum(bill.seconds for bill in bills)
    usd = sum(bill.cost_usd for bill in bills)
    return {"machines": len(bills), "seconds": seconds, "cost_usd": usd}
