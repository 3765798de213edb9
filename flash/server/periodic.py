"""What the periodic steps of the scheduler and the reconciler share."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from sqlalchemy.exc import InterfaceError, OperationalError

from flash.server.metrics import RECONCILER_ERRORS

LONGEST_BACKOFF = 10

logger = logging.getLogger(__name__)


class IntervalTimer:
    """Spaces out the calls of one kind, and more so while they fail."""

    def __init__(self, clock: Callable[[], datetime]) -> None:
        self._clock = clock
        self._failures = 0
        self._last: datetime | None = None

    def has_passed(self, seconds: float) -> bool:
        """Whether the last call is that long ago. Each failure in a row adds as much again, up to ten times."""
        if self._last is None:
            return True
        gone = (self._clock() - self._last).total_seconds()
        return not 0 <= gone < seconds * min(1 + self._failures, LONGEST_BACKOFF)  # A clock can be set back.

    def restart(self) -> None:
        self._last = self._clock()
        self._failures = 0

    def back_off(self) -> int:
        """Returns how many calls in a row have failed."""
        self._last = self._clock()
        self._failures += 1
        return self._failures


@contextmanager
def contained(subject: str) -> Iterator[None]:
    """Keeps a fault in one run's rows from stopping a step for all others."""
    try:
        yield
    except (OperationalError, InterfaceError):  # The database is away for all of them.
        raise
    except Exception:
        RECONCILER_ERRORS.labels(threading.current_thread().name).inc()
        logger.exception("reconciling %s failed; going on with the others", subject)
