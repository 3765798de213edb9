"""Finds machines for queued runs at one provider.

Each provider's thread posts its own bids, and rents when its bid is the best. So no thread ever calls, or waits long
for, another provider.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import func, select

from flash.core.errors import InputError, first_line
from flash.core.machines import Offer, Placement
from flash.core.states import Reason, RunState
from flash.providers.base import DeclinedError, NoCapacityError, OfferQuery, Provider
from flash.server.accounts.keys import find_org
from flash.server.billing.quotas import Quota
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import AttemptRow, RunRow
from flash.server.placement.demand import Demand
from flash.server.placement.offers import usable
from flash.server.placement.readiness import model_obstacles, obstacles
from flash.server.provider_timeouts import timeouts_of
from flash.server.runs import lifecycle
from flash.server.runs.views import models_of
from flash.server.scheduler.bids import Bid, bid_from
from flash.server.scheduler.faults import contained
from flash.server.scheduler.launch import READY, lock_if_ready, rent
from flash.server.scheduler.pacing import Pace
from flash.server.scheduler.warm_pool import WarmMachine, WarmPool, is_sensible
from flash.server.storage.encryption import SealedError

# How long another provider's bid is waited for.
PATIENCE_SECONDS = 20
# An offer that is older than this is not rented, but asked for again.
FRESH_SECONDS = 30
# A provider that has declined a run is not asked again for this long.
DECLINED_SECONDS = 300
# For this long, runs that need fewer GPUs may pass one that waits for an own machine.
PASSING_SECONDS = 600
# After a search that took longer, machines are ended before the next search begins.
SLOW_SECONDS = 1


class QueueEntry(NamedTuple):
    """Tells one of a run's stays in the queue from the next."""

    queued_at: datetime
    attempts: int


@dataclass
class Search:
    """One run's, at one provider. A restart loses only the time that it takes to ask again."""

    run: str
    org: str
    turn: QueueEntry
    demand: Demand
    began_at: datetime
    bid: Bid | None = None
    offers: list[Offer] | Exception | None = None
    refused: set[Offer] = field(default_factory=set)
    tries: int = 0
    shown: str = ""
    has_inputs: bool = False
    spares: dict[str, tuple[Placement | None, datetime]] = field(default_factory=dict)
    """By its token's hash, the run's place on each kept machine, and when that was first seen."""
    held_until: datetime | None = None
    """Until then every provider bids and none rents, since a kept machine is to be weighed against their bids."""


Board = dict[str, dict[str, Search]]
"""By provider and run."""


class Scheduler:
    def __init__(self, plane: ControlPlane, provider: Provider, board: Board, release: Callable[[], None]) -> None:
        """`release` ends the machines that are due."""
        self._plane, self._provider, self._board, self._release = plane, provider, board, release
        self._name, self._terms, self._pace = provider.name, timeouts_of(provider.name), Pace(plane.clock)
        self._spares = WarmPool(plane, provider.name)
        self._answers: dict[OfferQuery, tuple[datetime, list[Offer] | Exception]] = {}

    def step(self) -> None:
        """Launches one machine at most, so that a long queue does not keep this thread from ending others."""
        held: list[Offer] = []
        self._answers = {
            key: kept for key, kept in self._answers.items() if 0 <= self._age(kept[0]) < self._terms.watch
        }
        searches, shares = self._searches()
        for spare in self._spares.look():
            with contained(spare.name):
                if self._find_taker(spare, searches, shares):
                    return
        on_hold = self._on_hold()
        for search in sorted(searches, key=lambda search: (search.tries, shares[search.org].turn)):
            if search.run in on_hold:
                self._bid(search)
                continue
            if (share := shares[search.org]).is_full:  # It asks no provider, and keeps no GPUs from others.
                self._tell(search, share.why_no_room())
                continue
            bid = self._bid(search)
            if bid.busy and self._age(search.turn.queued_at) > PASSING_SECONDS:
                held.append(bid.busy)
            best = self._choose(search, share, held)
            if best and best.offer.provider == self._name and self._pace.allows(self._terms.pace):
                self._rent(search, best)
                return

    def _searches(self) -> tuple[list[Search], dict[str, Quota]]:
        now, known, searches = self._plane.clock(), self._board.get(self._name, {}), {}
        queued_at = func.coalesce(RunRow.resumed_at, RunRow.created_at)
        attempts = select(func.count()).where(AttemptRow.run_id == RunRow.id).correlate(RunRow).scalar_subquery()
        queue = READY.with_only_columns(RunRow.id, RunRow.org, RunRow.providers, queued_at, attempts).order_by(
            queued_at
        )
        with self._plane.reads.begin() as session:
            for run, org, providers, since, tried in session.execute(queue).all():
                turn = QueueEntry(since, tried)
                if run in known and known[run].turn == turn:
                    searches[run] = known[run]
                elif self._name in providers:
                    with contained(run):
                        searches[run] = Search(run, org, turn, Demand.of(session.get_one(RunRow, run), now), now)
            # Another provider's launch may yet be refused, and then what this one has said still holds.
            launching = session.scalars(select(RunRow.id).where(RunRow.state == RunState.PROVISIONING)).all()
            orgs = {search.org for search in searches.values()}
            shares = {org: Quota.of(session, find_org(session, org), now) for org in orgs}
        self._board[self._name] = {run: known[run] for run in launching if run in known} | searches
        return list(searches.values()), shares

    def _find_taker(self, spare: WarmMachine, searches: list[Search], shares: dict[str, Quota]) -> bool:
        """Whether a run took it: the first of its organisation's that it suits, and that has no better bid."""
        for search in (search for search in searches if search.org == spare.org):
            if spare.token_hash not in search.spares:
                search.spares[spare.token_hash] = spare.fit(search.demand), self._plane.clock()
            (placement, since), share = search.spares[spare.token_hash], spare.left_out_of(shares[search.org])
            if not (placement and share.has_room(placement) and share.can_pay(placement)):
                continue
            search.held_until = since + timedelta(seconds=PATIENCE_SECONDS)
            self._bid(search)
            bids = [self._bid_of(name, search) for name in search.demand.providers]
            if (None in bids or not spare.is_ready) and self._age(since) < PATIENCE_SECONDS:
                return False
            rivals = [rival for bid in bids if bid and (rival := bid.within(share).best([]))]
            if spare.is_ready and is_sensible(search.demand.spec, placement, rivals):
                with suppress(DeclinedError):  # It is told so when it tries to rent.
                    self._require_inputs(search)
                    if self._spares.hand_over(spare, search.run, search.turn.attempts, placement):
                        return True
            search.held_until = None
        self._spares.pass_over(spare)
        return False

    def _on_hold(self) -> set[str]:
        now, searches = self._plane.clock(), [one for some in [*self._board.values()] for one in [*some.values()]]
        return {one.run for one in searches if (until := one.held_until) and now < until}

    def _bid(self, search: Search) -> Bid:
        if search.bid and not search.bid.is_older(self._plane.clock()):
            return search.bid
        offers = self._offers(search.demand.wanted)
        if isinstance(offers, list):
            offers = usable(offers, search.demand.device)
            offers = [offer for offer in offers if search.demand.takes(offer) and offer not in search.refused]
        bid = search.bid if search.bid and offers == search.offers else None
        bid = bid or bid_from(self._name, search.demand, offers, self._no_bid(search))
        if bid.placements:
            bid = replace(bid, made_at=self._plane.clock(), lasts=min(FRESH_SECONDS, self._terms.longest_wait))
        else:
            bid = replace(bid, made_at=self._plane.clock(), lasts=self._no_bid(search).lasts)
            search.refused.clear()
        search.bid, search.offers = bid, offers
        return bid

    def _offers(self, wanted: OfferQuery) -> list[Offer] | Exception:
        if wanted not in self._answers:
            asked_at = self._plane.clock()
            try:
                answer: list[Offer] | Exception = self._provider.offers(wanted)
            except Exception as error:
                answer = error
            self._answers[wanted] = self._plane.clock(), answer
            if self._age(asked_at) > SLOW_SECONDS:
                self._release()
        return self._answers[wanted][1]

    def _no_bid(self, search: Search, why_not: str = "", verdict: Reason | None = None) -> Bid:
        """The longer a run has waited, the more rarely the provider is asked."""
        lasts = min(max(self._age(search.began_at) / 2, self._terms.watch), self._terms.longest_wait)
        return Bid(self._plane.clock(), lasts, why_not=why_not, verdict=verdict)

    def _choose(self, search: Search, share: Quota, held: list[Offer]) -> Placement | None:
        """The best of all providers' bids. Without any, the run is told why it waits, or fails."""
        bids = {name: (bid := self._bid_of(name, search)) and bid.within(share) for name in search.demand.providers}
        if None in bids.values() and self._age(search.began_at) < PATIENCE_SECONDS:
            return None
        firsts = [first for one in bids.values() if one and (first := one.best(held))]
        if not firsts:
            self._wait_or_fail(search, bids)
            return None
        return firsts[0] if len(firsts) == 1 else search.demand.rank([first.offer for first in firsts])[0]

    def _bid_of(self, provider: str, search: Search) -> Bid | None:
        if provider not in self._plane.providers:
            return self._no_bid(search, self._plane.why_unconfigured(provider))
        theirs = self._board.get(provider, {}).get(search.run)
        if theirs is None or theirs.turn != search.turn:
            return None
        bid = theirs.bid
        return bid if bid and not bid.is_older(self._plane.clock(), PATIENCE_SECONDS) else None

    def _wait_or_fail(self, search: Search, bids: dict[str, Bid | None]) -> None:
        passed = "an earlier run is waiting for its GPUs"
        why = "; ".join(f"{name}: {bid.why_not or passed if bid else 'no answer yet'}" for name, bid in bids.items())
        verdicts = [bid and bid.verdict for bid in bids.values()]
        if not all(verdicts):
            return self._tell(search, why)
        with self._plane.sessions.begin() as session:
            if run := lock_if_ready(session, search.run):
                reason = next((one for one in verdicts if one and one is not Reason.NO_MACHINE), Reason.NO_MACHINE)
                if reason is Reason.OUT_OF_MEMORY and run.attempts[-1].reason is reason:
                    why = f"{run.attempts[-1].message}. {why}"
                lifecycle.finish(session, run, reason, why, self._plane.clock())

    def _tell(self, search: Search, why: str) -> None:
        if why != search.shown:
            with self._plane.sessions.begin() as session:
                if run := lock_if_ready(session, search.run):
                    lifecycle.wait(session, run, why)
            search.shown = why

    def _rent(self, search: Search, placement: Placement) -> None:
        assert search.bid
        self._pace.succeeded()
        search.tries += 1
        if found := obstacles(self._plane, self._name):
            search.bid, search.offers = self._no_bid(search, found[0]), None
            return
        try:
            self._require_inputs(search)
            rent(self._plane, self._provider, search.run, search.turn.attempts, placement)
        except DeclinedError as error:
            declined = self._no_bid(search, first_line(error), Reason.NO_MACHINE)
            search.bid, search.offers = replace(declined, lasts=DECLINED_SECONDS), None
        except NoCapacityError:
            search.refused.add(placement.offer)
            rest = tuple(one for one in search.bid.placements if one.offer != placement.offer)
            search.bid = replace(search.bid, placements=rest) if rest else self._no_bid(search, "its offers were taken")
            search.offers = None
            if not rest:
                search.refused.clear()
        else:
            del self._board[self._name][search.run]
            self._answers.clear()

    def _require_inputs(self, search: Search) -> None:
        """Since the run was submitted, its token may have been revoked, or the server restarted without a key."""
        if search.has_inputs:
            return
        try:
            with self._plane.reads.begin() as session:
                run = session.get_one(RunRow, search.run)
                for secret in run.secrets:
                    self._plane.vault.open(secret.value)
                models = models_of(session, self._plane, run)
        except (InputError, SealedError) as error:
            raise DeclinedError(str(error)) from None
        if found := model_obstacles(self._plane, self._name, models):
            raise DeclinedError(found[0])
        search.has_inputs = True

    def _age(self, time: datetime) -> float:
        return (self._plane.clock() - time).total_seconds()
