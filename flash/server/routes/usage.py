"""What machines have cost, and which are open now."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Depends
from sqlalchemy import select
from sqlalchemy.orm import joinedload

from flash.core.states import MachineState
from flash.core.wire import Bill, GpuTotal, OpenMachine, RunTotal, Usage
from flash.server import ledger
from flash.server.routes.access import ThePlane, require_key
from flash.server.tables import MachineRow

router = APIRouter(prefix="/usage", dependencies=[Depends(require_key)])


@router.get("")
def get_usage(plane: ThePlane, since: datetime | None = None) -> Usage:
    """A machine that was running at `since` counts from then on. A time without a zone is in UTC."""
    since, now = since and since.replace(tzinfo=since.tzinfo or UTC), plane.clock()
    by_gpu, by_run, open_machines = defaultdict(list), defaultdict(list), []
    oldest_first = select(MachineRow).order_by(MachineRow.created_at).options(joinedload(MachineRow.attempt))
    with plane.sessions.begin() as session:
        for machine in session.scalars(oldest_first):
            if (bill := ledger.bill(machine, now, since)).seconds:
                by_gpu[bill.provider, bill.gpu, bill.count].append(bill)
                by_run[machine.attempt.run_id].append(bill)
            if machine.state is not MachineState.GONE:
                facts = {name: getattr(machine, name) for name in ("name", "state", "created_at", "problem")}
                whole = ledger.bill(machine, now).model_dump()
                open_machines.append(OpenMachine(run=machine.attempt.run_id, **facts, **whole))
    return Usage(
        since=since,
        by_gpu=[GpuTotal(provider=p, gpu=gpu, count=n, **_total(bills)) for (p, gpu, n), bills in by_gpu.items()],
        by_run=[RunTotal(run=run, **_total(bills)) for run, bills in by_run.items()],
        open_machines=open_machines,
        **_total([bill for bills in by_run.values() for bill in bills]),
    )


def _total(bills: list[Bill]) -> dict[str, Any]:
    seconds, usd = sum(bill.seconds for bill in bills), sum(bill.cost_usd for bill in bills)
    return {"machines": len(bills), "seconds": seconds, "cost_usd": usd}
