"""Exponential backoff, and the `Retry-After` header."""

import math
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime


@dataclass(frozen=True)
class Backoff:
    """Waits that double from `first` to `longest` seconds."""

    first: float
    longest: float = math.inf
    jitter: tuple[float, float] = (1, 1)
    """Each wait is multiplied by a random number in this range, so that callers do not all return at once."""

    def seconds(self, failures: int) -> float:
        """The wait after so many failures in a row, counted from 1."""
        doublings = min(failures - 1, 64)  # A long outage must not overflow a float.
        return min(self.first * 2**doublings, self.longest) * random.uniform(*self.jitter)


# Not a tenacity stop: those count from the first try, and cannot start anew when a transfer or a stream makes progress.
class Outage:
    """Failures in a row, retried for `patience` seconds from the first of them."""

    _BACKOFF = Backoff(first=0.1, longest=2)

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self.end()

    def end(self) -> None:
        """Something has succeeded, so the next failure is a first one."""
        self._deadline = math.inf
        self.tries = 0

    def wait(self, at_least: float = 0) -> bool:
        """Sleeps until the next try. False, at once, if there is no time for one."""
        now = time.monotonic()
        self._deadline = min(self._deadline, now + self._patience)
        if now + at_least >= self._deadline:
            return False
        self.tries += 1
        time.sleep(max(self._BACKOFF.seconds(self.tries), at_least))
        return True


def retry_after(headers: Mapping[str, str], default: float = 0) -> float:
    """The seconds that a response's `Retry-After` asks for, as a number or a date; `default` if it holds neither."""
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0, min(float(value), 10**9))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return default
