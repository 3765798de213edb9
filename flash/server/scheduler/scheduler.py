"""Chooses a machine for each queued run, from cached offers.

It calls no provider, nor anything else over the network. Searches and launches go to each provider's own thread, so a
slow or hanging one holds up no other.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from flash.core.machines import Offer, Placement
from flash.core.states import Reason
from flash.providers.base import DeclinedError, NoCapacityError
from flash.server.accounts.keys import find_org
from flash.server.billing.quotas import Quota
from flash.server.control_plane import ControlPlane
from flash.server.periodic import contained
from flash.server.runs import lifecycle
from flash.server.scheduler.launch import NoRouteToServerError, launch
from flash.server.scheduler.options import Options
from flash.server.scheduler.provider_proxy import PATIENCE_SECONDS, ProviderProxy
from flash.server.scheduler.queue import FRESH_SECONDS, QueuedRun, lock_if_ready, read_queue
from flash.server.scheduler.warm_pool import WarmMachine, WarmPool, hand_over, is_as_good

# For this long, runs that need fewer GPUs may pass one that waits for an own machine (backfill).
BACKFILL_SECONDS = 600


@dataclass(frozen=True)
class _Launch:
    """One that a provider's thread has been given."""

    run: QueuedRun
    offer: Offer
    outcome: Future[None]
    submitted_at: datetime
    warm: WarmMachine | None


@dataclass(frozen=True)
class _Choice:
    """A run's best option in this step."""

    run: QueuedRun
    placement: Placement
    is_stale: bool

    @property
    def refusals(self) -> int:
        return self.run.refusals[self.placement.offer.provider]


@dataclass
class _Ahead:
    """What the runs further up the queue have taken in this step."""

    reserved: list[Offer] = field(default_factory=list)
    """The busy own machines for which they have waited long."""
    claimed: set[str] = field(default_factory=set)
    """The providers whose next launch is theirs."""
    launched: set[str] = field(default_factory=set)
    refused: list[_Choice] = field(default_factory=list)
    """They come last at a provider that has refused them, so that they hold up no other run there."""


class Scheduler:
    """One for all providers. Each provider has one launch under way at most, so that it also gets to end machines."""

    def __init__(self, plane: ControlPlane, proxies: Mapping[str, ProviderProxy]) -> None:
        self._plane = plane
        self._proxies = proxies
        self._warm_pool = WarmPool(plane)
        self._queue: dict[str, QueuedRun] = {}
        self._quotas: dict[str, Quota] = {}
        self._launches: dict[str, _Launch] = {}

    def step(self) -> None:
        """Offers the warm machines to the queue, and then places its runs in fair-share order."""
        self._catch_up()
        held_back = set()
        for machine in self._warm_pool.machines():
            with contained(machine.name):
                held_back.add(self._find_taker(machine))
        ahead = _Ahead()
        for run in sorted(self._queue.values(), key=lambda run: self._quotas[run.org].fair_share):
            if run.id in held_back or ahead.launched.issuperset(run.demand.providers):
                continue
            with contained(run.id):
                self._place(run, ahead)
        for choice in sorted(ahead.refused, key=lambda choice: choice.refusals):
            self._launch(choice, ahead)

    def _catch_up(self) -> None:
        """With the launches that have ended, the searches that were answered, and the database."""
        # A launch that is refused puts its run back into the queue, and what was found out for it still holds.
        known = self._queue | {one.run.id: one.run for one in self._launches.values()}
        for name, proxy in self._proxies.items():
            if name in self._launches:
                with contained(self._launches[name].run.id):
                    self._follow_up(proxy, self._launches[name])
            proxy.update_cache()
        now = self._plane.clock()
        with self._plane.reads.begin() as session:
            self._queue = read_queue(session, known, now)
            orgs = {run.org for run in self._queue.values()}
            self._quotas = {org: Quota.of(session, find_org(session, org), now) for org in orgs}

    def _follow_up(self, proxy: ProviderProxy, sent: _Launch) -> None:
        if self._age(sent.submitted_at) > FRESH_SECONDS:
            sent.outcome.cancel()  # Without effect once it has begun.
        if not sent.outcome.done():
            return
        del self._launches[proxy.name]
        if sent.outcome.cancelled():
            return
        if sent.outcome.exception() and not sent.warm:
            sent.run.refusals[proxy.name] += 1
        try:
            sent.outcome.result()
        except (NoCapacityError, DeclinedError, NoRouteToServerError) as error:
            if sent.warm:  # The run is told why when it tries to rent.
                sent.run.warm_fits[sent.warm.token_hash] = (None, sent.submitted_at)
            else:
                sent.run.note_refusal(proxy, sent.offer, error, self._plane.clock())
        else:
            proxy.clear_cache()

    def _find_taker(self, machine: WarmMachine) -> str | None:
        """The first run of its organisation that it suits and that can do no better, or that may yet prove to."""
        for run in self._queue.values():
            if run.org != machine.org or machine.offer.provider not in run.demand.providers:
                continue
            if machine.token_hash not in run.warm_fits:
                run.warm_fits[machine.token_hash] = (machine.fit(run.demand), self._plane.clock())
            placement, since = run.warm_fits[machine.token_hash]
            quota = self._quotas[run.org].without(machine.offer)
            if not (placement and quota.allows(placement)):
                continue
            options = self._options(run, quota)
            is_patient = self._age(since) < PATIENCE_SECONDS
            if options is None or (is_patient and not machine.is_ready):
                return run.id
            rivals = filter(None, (one.best() for one in options.values()))
            if machine.is_ready and is_as_good(run.demand.spec, placement, rivals):
                if machine.offer.provider in self._launches:
                    return run.id if is_patient else None  # A provider that hangs must not keep the run from others.
                self._submit(run, placement, partial(hand_over, self._plane, machine, run, placement), machine)
                return run.id
        self._warm_pool.pass_over(machine)
        return None

    def _place(self, run: QueuedRun, ahead: _Ahead) -> None:
        """Launches its best option, or tells it why it waits."""
        quota = self._quotas[run.org]
        if self._proxies.keys().isdisjoint(run.demand.providers):
            return self._tell(run, "; ".join(map(self._plane.why_unconfigured, run.demand.providers)))
        if quota.is_full:  # It asks no provider, and keeps no GPUs from others.
            return self._tell(run, quota.why_no_room())
        options = self._options(run, quota)
        if self._age(run.queued_at) > BACKFILL_SECONDS:
            ahead.reserved += run.awaited
        if options is None:
            return
        firsts = list(filter(None, (one.best(ahead.reserved) for one in options.values())))
        if not firsts:
            return self._wait_or_fail(run, options)
        best = firsts[0] if len(firsts) == 1 else run.demand.rank([first.offer for first in firsts])[0]
        choice = _Choice(run, best, options[best.offer.provider].is_stale)
        if choice.refusals:
            ahead.refused.append(choice)
        else:
            self._launch(choice, ahead)

    def _launch(self, choice: _Choice, ahead: _Ahead) -> None:
        """If its provider is free. Either way, no later run gets that provider in this step."""
        run = choice.run
        best = choice.placement
        proxy = self._proxies[best.offer.provider]
        is_free = proxy.name not in ahead.claimed and proxy.name not in self._launches
        ahead.claimed.add(proxy.name)
        if is_free and not choice.is_stale and proxy.launches.has_passed(proxy.timeouts.min_interval):
            proxy.launches.restart()
            ahead.launched.add(proxy.name)
            self._quotas[run.org] = self._quotas[run.org].adding(best.offer)
            self._submit(run, best, partial(launch, self._plane, proxy.provider, run, best))

    def _options(self, run: QueuedRun, quota: Quota) -> dict[str, Options] | None:
        """By provider. None while one's answer is waited for."""
        found = {}
        for name in run.demand.providers:
            if name not in self._proxies:
                found[name] = Options(why_not=self._plane.why_unconfigured(name))
            elif options := run.options_at(self._proxies[name], self._plane.clock()):
                found[name] = options.within(quota)
        return found if found.keys() == set(run.demand.providers) else None

    def _submit(
        self, run: QueuedRun, placement: Placement, call: Callable[[], None], warm: WarmMachine | None = None
    ) -> None:
        name = placement.offer.provider
        outcome = self._proxies[name].submit(call, first=True)
        self._launches[name] = _Launch(run, placement.offer, outcome, self._plane.clock(), warm)

    def _wait_or_fail(self, run: QueuedRun, options: dict[str, Options]) -> None:
        if all(one.is_stale for one in options.values()):  # Not `any`: two providers may always answer in turns.
            return
        passed = "an earlier run is waiting for its GPUs"
        why = "; ".join(f"{name}: {one.why_not or passed}" for name, one in options.items())
        failures = [one.failure for one in options.values() if one.failure]
        if len(failures) < len(options):
            return self._tell(run, why)
        reason = next((one for one in failures if one is not Reason.NO_MACHINE), Reason.NO_MACHINE)
        with self._plane.sessions.begin() as session:
            if row := lock_if_ready(session, run.id):
                if reason is Reason.OUT_OF_MEMORY and row.attempts[-1].reason is reason:
                    why = f"{row.attempts[-1].message}. {why}"
                lifecycle.finish(session, row, reason, why, self._plane.clock())

    def _tell(self, run: QueuedRun, why: str) -> None:
        if why != run.shown:
            with self._plane.sessions.begin() as session:
                if row := lock_if_ready(session, run.id):
                    lifecycle.wait(session, row, why)
            run.shown = why

    def _age(self, time: datetime) -> float:
        return (self._plane.clock() - time).total_seconds()
