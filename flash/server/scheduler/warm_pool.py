"""The warm pool: hands a finished run's machine to the next run of its organisation, or evicts it before its time."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from flash.core.errors import InputError
from flash.core.machines import CPU, PROVIDERS, Offer, Placement
from flash.core.states import AttemptState, MachineState, Reason, RunState
from flash.plan.placement import outlasts
from flash.plan.timeline import BOOT_SECONDS
from flash.providers.boot import boot
from flash.providers.registry import provider_class
from flash.server.accounts.keys import find_org
from flash.server.billing import ledger
from flash.server.billing.caps import gpu_spec_of
from flash.server.billing.quotas import WORTHWHILE_SECONDS, Quota
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import KEPT, AttemptRow, MachineRow, RunRow, lock_machine
from flash.server.periodic import IntervalTimer, contained
from flash.server.placement.demand import Demand
from flash.server.runs import history, lifecycle, warm_pool
from flash.server.scheduler.launch import announce, claim, require_inputs
from flash.server.scheduler.queue import QueuedRun
from flash.spec.jobs import JobSpec

# Without a poll for this long, a machine is given to no run, and for this long, it is evicted.
UNSURE_SECONDS = 15
SILENT_SECONDS = 60
REVIEW_SECONDS = 5


@dataclass(frozen=True)
class WarmMachine:
    """A machine that waits for its next run, which so skips a cold start."""

    name: str
    org: str
    token_hash: str
    offer: Offer
    """With the rate and the disk that it has."""
    is_ready: bool
    """Whether its worker has cleared it, and has been heard lately."""
    may_idle: bool
    """Whether its last run has asked for it to wait. Otherwise it is kept only for runs that were queued already."""

    def fit(self, demand: Demand) -> Placement | None:
        if (self.offer.provider, self.offer.host) in demand.bad_hosts:
            return None
        try:
            (placed,) = demand.rank([self.offer.model_copy(update={"network": None})])  # It has its image.
        except InputError:
            return None
        seconds = placed.seconds and placed.seconds - BOOT_SECONDS
        usd = seconds and seconds * self.offer.hourly_usd / 3600
        disk_gb = int(self.offer.disk_gb or placed.disk_gb)  # Not this run's need: the next must know what there is.
        placed = placed.model_copy(
            update={"offer": self.offer, "seconds": seconds, "total_usd": usd, "disk_gb": disk_gb}
        )
        return placed if demand.can_afford(placed) else None


def is_as_good(spec: JobSpec, warm: Placement, rivals: Iterable[Placement]) -> bool:
    """Whether it is as good as each machine that the run could have instead, by what the run prefers."""

    def merit(one: Placement, has_estimates: bool) -> tuple[bool, float | None]:
        if not has_estimates:
            return False, one.offer.hourly_usd
        capped = outlasts(spec, one) or (one.total_usd or 0) > (spec.gpu.max_cost_usd or float("inf"))
        return capped, one.total_usd if spec.gpu.prefer == "cost" else one.seconds

    on_gpus = [(one, bool(warm.seconds and one.seconds)) for one in rivals if one.offer.gpu != CPU]
    return all(merit(warm, has_estimates) <= merit(one, has_estimates) for one, has_estimates in on_gpus)


class WarmPool:
    """The warm machines of all clouds. The Terminator ends those whose time is up, whatever happens here."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._clouds = [name for name in plane.providers if PROVIDERS[name].is_cloud]
        self._build = boot(plane.settings).build
        self._reviews = IntervalTimer(plane.clock)
        self._is_reviewing = False

    def machines(self) -> list[WarmMachine]:
        """It evicts those that no run could be given."""
        if not self._clouds:
            return []
        self._is_reviewing = self._reviews.has_passed(REVIEW_SECONDS)
        if self._is_reviewing:
            self._reviews.restart()
        now = self._plane.clock()
        kept = select(MachineRow).where(KEPT, MachineRow.provider.in_(self._clouds)).order_by(MachineRow.kept_until)
        faults = {}
        with self._plane.reads.begin() as session:
            for row in session.scalars(kept.options(joinedload(MachineRow.attempt).joinedload(AttemptRow.run))):
                with contained(row.name):
                    faults[_view(row, now)] = self._fault(session, row, now)
        for machine, why in faults.items():
            if why:
                self._evict(machine, why)
        return [machine for machine, why in faults.items() if not why]

    def pass_over(self, machine: WarmMachine) -> None:
        """No queued run takes it. It counts against its organisation's limits, and so gives way to one that waits."""
        if not machine.may_idle:
            self._evict(machine, "no queued run takes it")
        elif self._is_reviewing:
            waiting = select(RunRow.id).where(RunRow.state == RunState.QUEUED, RunRow.waiting.is_not(None))
            with self._plane.reads.begin() as session:
                run = session.scalar(waiting.where(RunRow.org == machine.org).limit(1))
            if run:
                self._evict(machine, f"{run} waits for another machine")

    def _fault(self, session: Session, machine: MachineRow, now: datetime) -> str | None:
        if machine.build != self._build:
            return "the server has another version or worker image now"
        if (now - (machine.polled_at or machine.attempt.ended_at or now)).total_seconds() > SILENT_SECONDS:
            return "its worker has fallen silent"
        org = find_org(session, machine.org) if self._is_reviewing else None
        if org and org.monthly_budget_usd is not None:
            is_short = Quota.of(session, org, now).seconds_left() < WORTHWHILE_SECONDS
            return "its organisation's monthly budget is nearly spent" if is_short else None
        return None

    def _evict(self, machine: WarmMachine, why: str) -> None:
        with self._plane.sessions.begin() as session:
            row = lock_machine(session, machine.name)
            if row.next_token_hash == machine.token_hash:
                warm_pool.evict(session, row, why)


def hand_over(plane: ControlPlane, warm: WarmMachine, queued: QueuedRun, placement: Placement) -> None:
    """In one transaction, and with no call to the provider, so that no crash can leave it half done."""
    require_inputs(plane, queued, warm.offer.provider)
    with plane.sessions.begin() as session:
        machine = lock_machine(session, warm.name)
        if machine.next_token_hash != warm.token_hash or machine.org != queued.org:
            return
        run = _is_ready(machine, plane.clock()) and claim(plane, session, queued, placement, is_warm=True)
        if not run:
            return
        now = plane.clock()
        earlier = machine.attempt
        receipt = _settle(machine, now)
        machine.kept_until = machine.next_token_hash = machine.polled_at = run.waiting = None
        machine.placement = placement.model_dump()
        machine.created_at = now
        with session.no_autoflush:
            lifecycle.start_attempt(session, run, machine, now)
            earlier.machine = receipt
        machine.attempt.token_hash = warm.token_hash
        # Its worker is there already, so its silence is not given the time that a boot takes.
        machine.attempt.state = AttemptState.RUNNING
        history.log(session, earlier.run, "detail", f"Its machine went to {run.id}")
        announce(session, machine, now, f", taken over from {earlier.run_id}")


def _is_ready(machine: MachineRow, now: datetime) -> bool:
    is_heard = machine.polled_at is not None and (now - machine.polled_at).total_seconds() <= UNSURE_SECONDS
    is_listed = not machine.missing_since and ledger.was_listed(machine) and len(ledger.running(machine)) == 1
    return is_heard and is_listed and warm_pool.is_kept(machine.kept_until, now)


def _view(machine: MachineRow, now: datetime) -> WarmMachine:
    placed = machine.placed
    attempt = machine.attempt
    assert machine.next_token_hash and attempt.ended_at
    disk_gb = placed.offer.disk_gb if provider_class(machine.provider).capabilities.has_fixed_disks else placed.disk_gb
    offer = placed.offer.model_copy(update={"hourly_usd": machine.hourly_usd, "disk_gb": disk_gb})
    may_idle = (now - attempt.ended_at).total_seconds() < (gpu_spec_of(attempt.run).keep_seconds or 0)
    return WarmMachine(machine.name, machine.org, machine.next_token_hash, offer, _is_ready(machine, now), may_idle)


def _settle(machine: MachineRow, now: datetime) -> MachineRow:
    """A closed row with the bill so far. The open one keeps the name under which the provider lists the machine."""
    same = ("org", "cards", "provider", "hourly_usd", "created_at", "placement", "billing_seconds")
    receipt = MachineRow(name=f"{machine.name}.{machine.attempt_id}", **{key: getattr(machine, key) for key in same})
    receipt.state = MachineState.GONE
    receipt.reason = Reason.COMPLETED
    receipt.ended_at = now
    receipt.charges = ledger.settle(machine, now)
    receipt.cost_usd = ledger.bill(receipt, now).cost_usd
    return receipt
