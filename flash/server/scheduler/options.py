"""A queued run's options at one provider: the placements that it could have there now, or why there are none."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from flash.core.errors import InputError, first_line
from flash.core.machines import PROVIDERS, Offer, Placement
from flash.core.states import Reason
from flash.plan.gpus import listed_offers
from flash.providers.base import DeclinedError
from flash.providers.registry import provider_class
from flash.server.billing.quotas import Quota
from flash.server.placement.demand import Demand

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """What one provider's offers come to for one run."""

    placements: tuple[Placement, ...] = ()
    """Best first."""
    why_not: str = ""
    failure: Reason | None = None
    """Set where waiting for this provider would not help."""
    busy: Offer | None = None
    """The own machine that the run waits for."""
    is_stale: bool = False
    """The provider is being asked again. Meanwhile they count against other providers', but are not acted on."""

    def best(self, reserved: Sequence[Offer] = ()) -> Placement | None:
        """`reserved` are the own machines that are kept for runs which have waited long."""
        kept = {machine for offer in reserved for machine in _machines_of(offer)}
        return next((one for one in self.placements if kept.isdisjoint(_machines_of(one.offer))), None)

    def within(self, quota: Quota) -> "Options":
        """Without what its organisation's limits do not allow now."""
        allowed = tuple(filter(quota.allows, self.placements))
        if allowed or not self.placements:
            return replace(self, placements=allowed)
        if not any(map(quota.has_room, self.placements)):
            return replace(self, placements=(), why_not=quota.why_no_room())
        # While others of its runs cost money, their end may leave enough.
        failure = None if quota.hourly_usd else Reason.OVER_BUDGET
        return replace(self, placements=(), why_not=quota.why_no_money(), failure=failure)


def _machines_of(offer: Offer) -> list[tuple[str, str, str]]:
    return [(offer.provider, host, offer.gpu) for host in offer.hosts]


def options_from(provider: str, demand: Demand, offers: list[Offer] | BaseException) -> Options:
    """From a provider's answer to a search."""
    if isinstance(offers, BaseException):
        failure = Reason.NO_MACHINE if isinstance(offers, DeclinedError) else None
        return Options(why_not=first_line(offers), failure=failure)
    live = _fit(demand, offers) if offers else Options(why_not="it has no machine")
    if live.placements:
        return live
    if catalog := listed_offers(provider):  # What it lists may come back into stock.
        listed = _fit(demand, catalog)
        too_dear = live.failure is Reason.COST_CAP
        why_not = f"what is in stock costs too much: {live.why_not}" if too_dear else "nothing that fits is in stock"
        return listed if listed.failure else Options(why_not=why_not)
    can_grow = PROVIDERS[provider].is_cloud or provider_class(provider).capabilities.can_grow
    return replace(live, failure=None) if live.failure is Reason.NO_MACHINE and can_grow else live


def _fit(demand: Demand, offers: list[Offer]) -> Options:
    try:
        fitting = demand.rank(offers)
    except InputError as error:
        return Options(why_not=str(error), failure=Reason.OUT_OF_MEMORY if demand.out_of_memory else Reason.NO_MACHINE)
    except Exception as error:  # One run's profile must not hold up the queue.
        logger.exception("could not plan a run")
        return Options(why_not=f"the run could not be planned: {first_line(error)}", failure=Reason.NO_MACHINE)
    affordable = [placement for placement in fitting if demand.can_afford(placement)]
    if not affordable:
        failure, why_not = demand.shortfall(fitting)
        return Options(why_not=why_not, failure=failure)
    if free := tuple(placement for placement in affordable if placement.offer.available):
        return Options(placements=free)
    return Options(why_not="all that fits is busy", busy=affordable[0].offer)
