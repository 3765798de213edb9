"""Spaces out the calls of one kind to one provider, and more so while they fail."""

from collections.abc import Callable
from datetime import datetime

LONGEST_BACK_OFF = 10


class Pace:
    def __init__(self, clock: Callable[[], datetime]) -> None:
        self._clock, self._failures = clock, 0
        self._last: datetime | None = None

    def allows(self, seconds: float) -> bool:
        """Whether the last call is that long ago. Each failure in a row adds as much again, up to ten times."""
        if self._last is None:
            return True
        gone = (self._clock() - self._last).total_seconds()
        return not 0 <= gone < seconds * min(1 + self._failures, LONGEST_BACK_OFF)  # A clock can be set back.

    def succeeded(self) -> None:
        self._last, self._failures = self._clock(), 0

    def failed(self) -> int:
        self._last, self._failures = self._clock(), self._failures + 1
        return self._failures
