"""What a run asks of its next machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from flash.core.machines import CPU, PROVIDERS, Offer, Placement
from flash.core.profile import Profile
from flash.core.states import Reason
from flash.core.wording import dollars, duration
from flash.plan.caps import with_defaults
from flash.plan.placement import rank, wanted_counts
from flash.plan.serving import rank_hosts
from flash.plan.timeline import disk_gb
from flash.providers.base import OfferQuery
from flash.providers.registry import cold_start_seconds, provider_class
from flash.server.billing.caps import Budget, gpu_spec_of, name_cap
from flash.server.db.tables.runs import RunRow
from flash.spec.jobs import JobSpec, ServingSpec, job_spec
from flash.spec.schema import RunSpec


@dataclass(frozen=True)
class Demand:
    """A job's requirements, and what its earlier attempts have shown."""

    spec: JobSpec
    providers: list[str]
    profile: Profile | None
    device: str | None
    from_step: int = 0
    out_of_memory: Sequence[Placement] = ()
    bad_hosts: Sequence[tuple[str, str]] = ()
    """By provider and host: where its earlier machines were lost."""
    spent: Budget | None = None
    had_gpu: bool = False
    failed_hosts: frozenset[str] = frozenset()
    """Those that took its gangs down."""

    @classmethod
    def of(cls, run: RunRow, now: datetime) -> "Demand":
        retried = [one for one in run.attempts if one.reason and one.reason.worth_retrying]
        lost = [one.machine.placed for one in retried]
        return cls(
            job_spec(run.kind, run.spec).model_copy(update={"gpu": gpu_spec_of(run)}),
            run.providers,
            Profile.model_validate(run.profile) if run.profile else None,
            run.device,
            run.saved_step,
            [Placement.model_validate(placement) for placement in run.out_of_memory],
            [(placed.offer.provider, placed.offer.host) for placed in lost if placed.offer.host],
            Budget.for_next_machine(run, now),
            any(one.machine.placed.offer.gpu != CPU for one in run.attempts),
            frozenset(filter(None, (one.failed_host for one in retried))),
        )

    @property
    def query(self) -> OfferQuery:
        gpu = self.spec.gpu
        counts = tuple(wanted_counts(self.spec))
        hosts = tuple(gpu.hosts or ())
        return OfferQuery(counts, disk_gb(self.spec, self.profile), gpu.spot, gpu.nodes, hosts, self.failed_hosts)

    def takes(self, offer: Offer) -> bool:
        """A run that has had a GPU, or could rent one, waits for it rather than crawl on a pool's CPU."""
        expects_gpu = self.had_gpu or any(PROVIDERS[name].is_cloud for name in self.providers)
        return not (expects_gpu and offer.gpu == CPU and provider_class(offer.provider).capabilities.has_members)

    def rank(self, offers: Sequence[Offer], whole_market: bool = False) -> list[Placement]:
        """Best first, but a host that has let the run down comes after all others."""
        if isinstance(self.spec, ServingSpec):
            ranked = rank_hosts(self.spec, self.profile, offers, self.out_of_memory, whole_market)
        else:
            spec = self._spec_for(self.spec, offers)
            ranked = rank(spec, self.profile, offers, self.from_step, self.out_of_memory, whole_market)
        return sorted(ranked, key=lambda one: self._has_let_down(one.offer))

    def can_afford(self, placement: Placement) -> bool:
        room = self._budget.room(placement.offer.hourly_usd)
        return room is None or room.seconds > self._least_seconds(placement)

    def shortfall(self, placements: Sequence[Placement]) -> tuple[Reason, str]:
        """Why it can afford none of them."""
        cheapest = min(placements, key=lambda one: one.offer.hourly_usd)
        offer = cheapest.offer
        room = self._budget.room(offer.hourly_usd)
        assert room
        rate = f" at {dollars(offer.hourly_usd)} an hour" if offer.hourly_usd else ""
        return room.cap, (
            f"{name_cap(self._budget.caps, room.cap)} leaves the run {duration(max(room.seconds, 0))} on "
            f"{offer.count} x {offer.gpu}{rate}, but starting up, one step and saving take at least "
            f"{duration(self._least_seconds(cheapest))}"
        )

    def _has_let_down(self, offer: Offer) -> bool:
        return (offer.provider, offer.host) in self.bad_hosts or not self.failed_hosts.isdisjoint(offer.hosts)

    @property
    def _budget(self) -> Budget:
        return self.spent or Budget(with_defaults(self.spec.gpu))

    def _spec_for(self, spec: RunSpec, offers: Sequence[Offer]) -> RunSpec:
        """A default that does not follow the quote ranks paid machines as a cap that the user has set would."""
        if not all(offer.hourly_usd for offer in offers):
            return spec
        gpu = spec.gpu.model_copy(update={"max_wall_seconds": self._budget.caps.max_wall_seconds})
        return spec.model_copy(update={"gpu": gpu})

    def _least_seconds(self, placement: Placement) -> float:
        offer = placement.offer
        reserve = self._budget.reserve(offer.hourly_usd)
        return cold_start_seconds(offer.provider) + (placement.step_seconds or 0) + reserve.to_save + reserve.to_end
