"""Hands a kept machine to a queued run of its organisation, or lets it go before its time."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from flash.core.errors import InputError
from flash.core.machines import CLOUDS, CPU, Offer, Placement
from flash.core.states import AttemptState, MachineState, Reason, RunState
from flash.plan.placement import outlasts
from flash.plan.timeline import BOOT_SECONDS
from flash.providers.boot import boot
from flash.server.accounts.keys import find_org
from flash.server.billing import ledger
from flash.server.billing.caps import gpu_of
from flash.server.billing.quotas import WORTHWHILE_SECONDS, Quota
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import KEPT, AttemptRow, MachineRow, RunRow, lock_machine
from flash.server.placement.demand import Demand
from flash.server.runs import history, lifecycle, warm_pool
from flash.server.scheduler.faults import contained
from flash.server.scheduler.launch import announce, lock_if_ready
from flash.server.scheduler.pacing import Pace
from flash.spec.jobs import JobSpec

# Without a poll for this long, a machine is given to no run, and for this long, it is let go.
UNSURE_SECONDS, SILENT_SECONDS = 15, 60
REVIEW_SECONDS = 5


@dataclass(frozen=True)
class WarmMachine:
    """A kept machine."""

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
            (placed,) = demand.rank([self.offer])
        except InputError:
            return None
        seconds = placed.seconds and placed.seconds - BOOT_SECONDS
        usd = seconds and seconds * self.offer.hourly_usd / 3600
        disk_gb = int(self.offer.disk_gb or placed.disk_gb)  # Not this run's need: the next must know what there is.
        placed = placed.model_copy(update={"seconds": seconds, "total_usd": usd, "disk_gb": disk_gb})
        return placed if demand.can_afford(placed) else None

    def left_out_of(self, share: Quota) -> Quota:
        return replace(share, gpus=share.gpus - self.offer.count, hourly_usd=share.hourly_usd - self.offer.hourly_usd)


def is_sensible(spec: JobSpec, kept: Placement, rivals: Iterable[Placement]) -> bool:
    """Whether it is as good as each machine that the run could have instead, by what the run prefers."""

    def merit(one: Placement, has_estimates: bool) -> tuple[bool, float | None]:
        if not has_estimates:
            return False, one.offer.hourly_usd
        capped = outlasts(spec, one) or (one.total_usd or 0) > (spec.gpu.max_cost_usd or float("inf"))
        return capped, one.total_usd if spec.gpu.prefer == "cost" else one.seconds

    cards = [(one, bool(kept.seconds and one.seconds)) for one in rivals if one.offer.gpu != CPU]
    return all(merit(kept, has_estimates) <= merit(one, has_estimates) for one, has_estimates in cards)


class WarmPool:
    """One provider's. The Releaser ends those whose time is up, whatever happens here."""

    def __init__(self, plane: ControlPlane, provider: str) -> None:
        self._plane, self._provider, self._reviews = plane, provider, Pace(plane.clock)
        self._build, self._is_reviewing = boot(plane.settings).build, False

    def look(self) -> list[WarmMachine]:
        """It lets go of those that no run could be given."""
        if self._provider not in CLOUDS:
            return []
        if is_reviewing := self._reviews.allows(REVIEW_SECONDS):
            self._reviews.succeeded()
        self._is_reviewing, now, spares, unfit = is_reviewing, self._plane.clock(), [], []
        kept = select(MachineRow).where(KEPT, MachineRow.provider == self._provider).order_by(MachineRow.kept_until)
        with self._plane.reads.begin() as session:
            for machine in session.scalars(kept.options(joinedload(MachineRow.attempt).joinedload(AttemptRow.run))):
                with contained(machine.name):
                    if why := self._fault(session, machine, now):
                        unfit.append((machine.name, machine.next_token_hash, why))
                    else:
                        spares.append(_spare(machine, now))
        for one in unfit:
            self._let_go(*one)
        return spares

    def pass_over(self, spare: WarmMachine) -> None:
        """No queued run takes it. It counts against its organisation's limits, and so gives way to one that waits."""
        if not spare.may_idle:
            return self._let_go(spare.name, spare.token_hash, "no queued run takes it")
        if self._is_reviewing:
            waiting = RunRow.org == spare.org, RunRow.state == RunState.QUEUED, RunRow.waiting.is_not(None)
            with self._plane.reads.begin() as session:
                run = session.scalar(select(RunRow.id).where(*waiting).limit(1))
            if run:
                self._let_go(spare.name, spare.token_hash, f"{run} waits for another machine")

    def hand_over(self, spare: WarmMachine, run_id: str, attempts: int, placement: Placement) -> bool:
        """In one transaction, and with no call to the provider, so that no crash can leave it half done."""
        with self._plane.sessions.begin() as session:
            machine, run, now = lock_machine(session, spare.name), lock_if_ready(session, run_id), self._plane.clock()
            if machine.next_token_hash != spare.token_hash or not _is_ready(machine, now):
                return False
            if run is None or len(run.attempts) != attempts or run.org != machine.org:
                return False
            share = spare.left_out_of(Quota.of(session, org := find_org(session, run.org, lock=True), now))
            if not (share.has_room(placement) and share.can_pay(placement)):
                return False
            earlier, receipt = machine.attempt, _settle(machine, now)
            machine.kept_until = machine.next_token_hash = machine.polled_at = run.waiting = None
            machine.placement, machine.created_at, org.served_at = placement.model_dump(), now, now
            with session.no_autoflush:
                lifecycle.start_attempt(session, run, machine, now)
                earlier.machine = receipt
            # Its worker is there already, so its silence is not given the time that a boot takes.
            machine.attempt.token_hash, machine.attempt.state = spare.token_hash, AttemptState.RUNNING
            history.log(session, earlier.run, "detail", f"Its machine went to {run.id}")
            announce(session, machine, now, f", taken over from {earlier.run_id}")
            return True

    def _fault(self, session: Session, machine: MachineRow, now: datetime) -> str | None:
        if machine.build != self._build:
            return "the server has another version or worker image now"
        if (now - (machine.polled_at or machine.attempt.ended_at or now)).total_seconds() > SILENT_SECONDS:
            return "its worker has fallen silent"
        if self._is_reviewing and (org := find_org(session, machine.org)).monthly_budget_usd is not None:
            is_short = Quota.of(session, org, now).seconds_left() < WORTHWHILE_SECONDS
            return "its organisation's monthly budget is nearly spent" if is_short else None
        return None

    def _let_go(self, name: str, token_hash: str | None, why: str) -> None:
        with self._plane.sessions.begin() as session:
            if (machine := lock_machine(session, name)).next_token_hash == token_hash:
                warm_pool.let_go(session, machine, why)


def _is_ready(machine: MachineRow, now: datetime) -> bool:
    is_heard = machine.polled_at is not None and (now - machine.polled_at).total_seconds() <= UNSURE_SECONDS
    is_listed = not machine.missing_since and ledger.was_listed(machine) and len(ledger.running(machine)) == 1
    return is_heard and is_listed and warm_pool.is_kept(machine.kept_until, now)


def _spare(machine: MachineRow, now: datetime) -> WarmMachine:
    placed, attempt = machine.placed, machine.attempt
    assert placed and machine.next_token_hash and attempt.ended_at
    # Lambda's disk comes with the type. The others make one of the size that is ordered.
    disk_gb = placed.offer.disk_gb if machine.provider == "lambda" else placed.disk_gb
    offer = placed.offer.model_copy(update={"hourly_usd": machine.hourly_usd, "disk_gb": disk_gb})
    may_idle = (now - attempt.ended_at).total_seconds() < (gpu_of(attempt.run).keep_seconds or 0)
    return WarmMachine(machine.name, machine.org, machine.next_token_hash, offer, _is_ready(machine, now), may_idle)


def _settle(machine: MachineRow, now: datetime) -> MachineRow:
    """A closed row with the bill so far. The open one keeps the name under which the provider lists the machine."""
    same = ("org", "cards", "provider", "hourly_usd", "created_at", "placement", "billing_seconds")
    receipt = MachineRow(name=f"{machine.name}.{machine.attempt_id}", **{key: getattr(machine, key) for key in same})
    receipt.state, receipt.reason, receipt.ended_at = MachineState.GONE, Reason.COMPLETED, now
    receipt.charges = ledger.settle(machine, now)
    receipt.cost_usd = ledger.bill(receipt, now).cost_usd
    return receipt
