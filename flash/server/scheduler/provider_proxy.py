"""A provider as the scheduler sees it: cached offers, and a queue of calls that the provider's own thread makes."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from typing import Any

from flash.core.machines import Offer
from flash.providers.base import OfferQuery, Provider
from flash.providers.registry import provider_class
from flash.server.periodic import IntervalTimer

# How long a provider's answer is waited for.
PATIENCE_SECONDS = 20


class ProviderProxy:
    """Only `call_next` is for the provider's thread. The rest is for the scheduler's, and never blocks."""

    def __init__(self, provider: Provider, clock: Callable[[], datetime], answered: threading.Event) -> None:
        """`answered` is set whenever the queue has been worked off."""
        self.provider = provider
        self.name = provider.name
        self.launches = IntervalTimer(clock)
        self.timeouts = provider_class(provider.name).timeouts
        self.searches: dict[OfferQuery, tuple[datetime, Future[list[Offer]]]] = {}
        self._offers: dict[OfferQuery, tuple[datetime, list[Offer] | BaseException]] = {}
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._has_calls = threading.Semaphore(0)
        self._clock = clock
        self._answered = answered

    def offers(self, query: OfferQuery) -> list[Offer] | BaseException | None:
        """The cached answer. Without one, a search is queued."""
        if query in self._offers:
            return self._offers[query][1]
        if query not in self.searches:
            self.searches[query] = (self._clock(), self.submit(partial(self.provider.offers, query)))
        return None

    def is_late(self, query: OfferQuery) -> bool:
        return not 0 <= self._age(self.searches[query][0]) < PATIENCE_SECONDS

    def update_cache(self) -> None:
        """Drops old answers and takes in new ones. Between two updates, all runs see the same."""
        for query, (cached_at, _) in list(self._offers.items()):
            if not 0 <= self._age(cached_at) < self.timeouts.poll_interval:
                del self._offers[query]
        for query, (_, search) in list(self.searches.items()):
            if search.done():
                self._offers[query] = (self._clock(), search.exception() or search.result())
                del self.searches[query]

    def clear_cache(self) -> None:
        """After a launch. Answers that are not yet taken in go too, since they may be from before it."""
        self.update_cache()
        self._offers.clear()

    def submit(self, call: Callable[[], Any], first: bool = False) -> Future[Any]:
        future: Future[Any] = Future()
        enqueue = self._calls.appendleft if first else self._calls.append
        enqueue((call, future))
        self._has_calls.release()
        return future

    def call_next(self, timeout: float) -> bool:
        """Makes the next call. False if none came in time."""
        if not self._has_calls.acquire(timeout=timeout):
            return False
        call, future = self._calls.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
        if not self._calls:
            self._answered.set()
        return True

    def _age(self, time: datetime) -> float:
        return (self._clock() - time).total_seconds()
