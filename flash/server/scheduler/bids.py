"""What each provider can do for a queued run. Bids are the only thing that the providers' threads share."""

import logging
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from flash.core.errors import InputError, first_line
from flash.core.machines import CLOUDS, Offer, Placement
from flash.core.states import Reason
from flash.plan.gpus import listed_offers
from flash.providers.base import DeclinedError
from flash.server.billing.quotas import Quota
from flash.server.placement.demand import Demand
from flash.server.provider_timeouts import timeouts_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bid:
    made_at: datetime
    lasts: float
    """Seconds until the provider is asked again."""
    placements: tuple[Placement, ...] = ()
    """Those that can be had now, best first."""
    why_not: str = ""
    verdict: Reason | None = None
    """Set where waiting for this provider would not help."""
    busy: Offer | None = None
    """The own machine that it waits for."""

    def best(self, held: list[Offer]) -> Placement | None:
        """`held` are the own machines that are kept for runs which have waited long."""
        kept = {(offer.provider, offer.host, offer.gpu) for offer in held}
        return next((p for p in self.placements if (p.offer.provider, p.offer.host, p.offer.gpu) not in kept), None)

    def within(self, share: Quota) -> "Bid":
        """Without what its organisation's limits do not allow now."""
        roomy = [placement for placement in self.placements if share.has_room(placement)]
        allowed = tuple(placement for placement in roomy if share.can_pay(placement))
        if allowed or not self.placements:
            return replace(self, placements=allowed)
        if not roomy:
            return replace(self, placements=(), why_not=share.why_no_room())
        # While others of its runs cost money, their end may leave enough.
        verdict = None if share.hourly_usd else Reason.OVER_BUDGET
        return replace(self, placements=(), why_not=share.why_no_money(), verdict=verdict)

    def is_older(self, now: datetime, grace: float = 0) -> bool:
        return not timedelta(0) <= now - self.made_at < timedelta(seconds=self.lasts + grace)


def bid_from(provider: str, demand: Demand, offers: list[Offer] | Exception, empty: Bid) -> Bid:
    """`empty` says how long a bid without placements lasts."""
    if isinstance(offers, Exception):
        verdict = Reason.NO_MACHINE if isinstance(offers, DeclinedError) else None
        return replace(empty, why_not=first_line(offers), verdict=verdict)
    live = _judge(demand, offers, empty) if offers else replace(empty, why_not="it has no machine")
    if live.placements:
        return live
    if provider in CLOUDS:  # What it lists may come back into stock.
        listed = _judge(demand, listed_offers(provider), empty)
        too_dear = live.verdict is Reason.COST_CAP
        why_not = f"what is in stock costs too much: {live.why_not}" if too_dear else "nothing that fits is in stock"
        return listed if listed.verdict else replace(empty, why_not=why_not)
    return replace(live, verdict=None) if live.verdict is Reason.NO_MACHINE and timeouts_of(provider).grows else live


def _judge(demand: Demand, offers: list[Offer], empty: Bid) -> Bid:
    try:
        fitting = demand.rank(offers)
    except InputError as error:
        verdict = Reason.OUT_OF_MEMORY if demand.out_of_memory else Reason.NO_MACHINE
        return replace(empty, why_not=str(error), verdict=verdict)
    except Exception as error:  # One run's profile must not hold up the queue.
        logger.exception("could not plan a run")
        return replace(empty, why_not=f"the run could not be planned: {first_line(error)}", verdict=Reason.NO_MACHINE)
    affordable = [placement for placement in fitting if demand.can_afford(placement)]
    if not affordable:
        verdict, why_not = demand.shortfall(fitting)
        return replace(empty, why_not=why_not, verdict=verdict)
    if free := tuple(placement for placement in affordable if placement.offer.available):
        return replace(empty, placements=free)
    return replace(empty, why_not="all that fits is busy", busy=affordable[0].offer)
