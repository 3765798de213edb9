"""What a run may still spend, in dollars and in machine time."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from flash.core.spec import GpuSpec
from flash.core.states import Reason
from flash.core.wire import Purse
from flash.core.wording import dollars, duration
from flash.server import ledger
from flash.server.tables import RunRow

# Kept back from a cap for writing and uploading a checkpoint, and for ending the machine. Less of a short cap.
SAVE_SECONDS, SAVE_SHARE = 120, 0.2
END_SECONDS, END_SHARE = 20, 0.05


class Room(NamedTuple):
    """How long a machine may last, and the cap that says so."""

    seconds: float
    cap: Reason


class Reserve(NamedTuple):
    """The seconds at the end of a cap in which nothing is trained."""

    to_save: float
    to_end: float


@dataclass(frozen=True)
class Budget:
    gpu: GpuSpec
    usd: float = 0
    """Spent, as are the seconds."""
    seconds: float = 0
    paid_seconds: float = 0

    @classmethod
    def of(cls, run: RunRow, now: datetime) -> "Budget":
        """Counts the attempts since the run was last resumed."""
        attempts = run.attempts[run.counted_from - 1 :]
        bills = [ledger.bill(attempt.machine, now) for attempt in attempts]
        usd, seconds = sum(bill.cost_usd for bill in bills), sum(bill.seconds for bill in bills)
        usd += sum(attempt.teacher_usd for attempt in attempts)
        return cls(caps_of(run), usd, seconds, sum(bill.seconds for bill in bills if bill.hourly_usd))

    def room(self, hourly_usd: float, billing_seconds: int = 1) -> Room | None:
        """In whole billing units, since a unit that is begun is paid for. None where no cap applies."""
        rooms = []
        if self.gpu.max_cost_usd and hourly_usd:
            rooms.append(Room((self.gpu.max_cost_usd - self.usd) / hourly_usd * 3600, Reason.COST_CAP))
        if limit := self.gpu.time_cap(hourly_usd):
            used = self.seconds if self.gpu.max_wall_seconds else self.paid_seconds
            rooms.append(Room(limit - used, Reason.TIME_CAP))
        if not rooms:
            return None
        seconds, cap = min(rooms)
        return Room(math.floor(round(min(seconds, 10**10), 6) / billing_seconds) * billing_seconds, cap)

    def reserve(self, hourly_usd: float) -> Reserve:
        whole = Budget(self.gpu).room(hourly_usd)
        seconds = whole.seconds if whole else 0
        return Reserve(min(SAVE_SECONDS, SAVE_SHARE * seconds), min(END_SECONDS, END_SHARE * seconds))

    def purse(self, hourly_usd: float) -> Purse | None:
        """A teacher's calls cost money faster than reports could stop them, so the trainer keeps the cap too."""
        if not self.gpu.max_cost_usd:
            return None
        kept_back = sum(self.reserve(hourly_usd)) * hourly_usd / 3600
        return Purse(usd=self.gpu.max_cost_usd - self.usd - kept_back, hourly_usd=hourly_usd)


def caps_of(run: RunRow) -> GpuSpec:
    return GpuSpec.model_validate(run.spec.get("gpu", {}) | run.allowance)


def name_cap(gpu: GpuSpec, cap: Reason) -> str:
    if cap is Reason.OVER_BUDGET:
        return "its organisation's monthly budget"
    if cap is Reason.COST_CAP:
        return f"its cap of {dollars(gpu.max_cost_usd or 0)} (gpu.max_cost_usd)"
    source = "gpu.max_wall_seconds" if gpu.max_wall_seconds else "the default for gpu.max_wall_seconds"
    return f"its cap of {duration(gpu.time_cap(hourly_usd=1) or 0)} ({source})"
