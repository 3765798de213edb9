"""The rate limit of each key or token, at this replica. It is used on the event loop alone, and needs no lock."""

import time
from collections.abc import Callable

from flash.core.errors import TooFastError

BURST_SECONDS = 10
SWEPT_ABOVE = 10_000


class RateLimiter:
    """A token bucket for each key, which allows a burst of BURST_SECONDS."""

    def __init__(self, rate: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._rate = rate
        self._clock = clock
        self._paid_until: dict[int, float] = {}
        self._sweep_above = SWEPT_ABOVE

    def refuse_if_empty(self, token: str) -> None:
        """Raises if over the limit. Call it before the token's lookup, so that a flood costs the database nothing."""
        if self._rate and self._paid_until.get(hash(token), 0) - self._clock() > BURST_SECONDS:
            raise TooFastError(f"this key is over its rate limit of {self._rate:g} requests a second; try again later")

    def spend(self, token: str) -> None:
        """Counts a request. Only for valid tokens, so that made-up ones take no memory."""
        if not self._rate:
            return
        now = self._clock()
        self._paid_until[hash(token)] = max(self._paid_until.get(hash(token), now), now) + 1 / self._rate
        if len(self._paid_until) > self._sweep_above:
            self._paid_until = {key: until for key, until in self._paid_until.items() if until > now}
            self._sweep_above = SWEPT_ABOVE + 2 * len(self._paid_until)
