"""While the control plane is away, a worker trains on, and keeps the caps that it was last given."""

import ctypes
import math
import mmap
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from flash.client.worker import WorkerClient
from flash.core.errors import FlashError
from flash.core.events import (
    LONGEST_OFFLINE_SECONDS,
    PARKING_SECONDS,
    PATIENCE_SECONDS,
    STEPS_AHEAD,
    Event,
    OfflineLimits,
    ReportReply,
    Spent,
    Stepped,
)
from flash.core.states import Reason
from flash.core.wire import NextAttempt

# After this long without an answer, the control plane counts as away. Until then the caps are its to keep.
AWAY_SECONDS = 10
REFRESH_SECONDS = 60


class _CapReachedError(BaseException):
    """It is raised wherever the worker happens to be, so no handler of ordinary errors may take it."""


class _Times(ctypes.Structure):
    _fields_ = (("answered_at", ctypes.c_double), ("end_at", ctypes.c_double), ("to_park", ctypes.c_double))


class MachineDeadline:
    """When a machine must be ended. It is in shared memory, since each attempt has a process of its own."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._times = _Times.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Times)))
        self._times.answered_at = -math.inf
        self.move(time.monotonic() + seconds)

    def move(self, end_at: float, to_park: float = 0) -> None:
        """`to_park` are the seconds after it in which the worker may still put its work away."""
        self._times.end_at = end_at
        self._times.to_park = to_park

    def note_answer(self) -> None:
        self._times.answered_at = time.monotonic()

    def unheard_seconds(self) -> float:
        return time.monotonic() - self._times.answered_at

    def is_near(self, seconds: float) -> bool:
        """Whether at most that long is left, and the control plane is not there to act."""
        return self.unheard_seconds() > AWAY_SECONDS and time.monotonic() + seconds >= self._times.end_at

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Breaks off whatever the main thread does when it has come, a call that hangs included."""

        def check(*_: object) -> None:
            if self.is_near(-self._times.to_park):
                raise _CapReachedError

        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, 1, 1)
        try:
            yield
        except _CapReachedError:
            raise FlashError("the run's cap is reached, and the control plane is away") from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


class OfflineClient(WorkerClient):
    """Asks for the attempt's limits with its reports. Once it has them, it outlasts an outage of up to a week."""

    def __init__(self, url: str, key: str, patience: float, deadline: MachineDeadline) -> None:
        super().__init__(url, key, patience)
        self._deadline = deadline
        self._limits: OfflineLimits | None = None
        self._asked_at = self._given_at = -math.inf
        self._cap: Reason | None = None
        self._fees_usd = 0.0
        self._step_seconds = 0.0

    @property
    def is_nearby(self) -> bool:
        return False  # A forward only looks like loopback.

    def report(self, events: Sequence[Event | bytes], wants_limits: bool = False) -> ReportReply:
        wants_limits |= time.monotonic() - self._asked_at > REFRESH_SECONDS
        if wants_limits:
            self._asked_at = time.monotonic()
        reply = super().report(events, wants_limits)
        self._deadline.note_answer()
        if reply.limits:
            self._limits = reply.limits
            self._given_at = time.monotonic()
            self.patience = LONGEST_OFFLINE_SECONDS
            self._move_deadline()
        elif wants_limits:
            self._deadline.move(math.inf)
        return reply

    def next_attempt(self) -> NextAttempt:
        answer = super().next_attempt()
        self._deadline.note_answer()
        # A new run has room for a cold start, and its own limits come with its first report.
        self._deadline.move(time.monotonic() + (REFRESH_SECONDS if answer.is_ready else answer.kept_seconds))
        return answer

    def observe(self, event: Event) -> None:
        """Takes note of what the trainer spends, and of how long it needs to finish a step."""
        if isinstance(event, Stepped):
            self._step_seconds = event.metrics.get("seconds") or 0
        elif isinstance(event, Spent):
            self._fees_usd = max(self._fees_usd, event.teacher_usd + event.judge_usd)
            self._move_deadline()

    def cap_to_keep(self) -> Reason | None:
        """The cap for which the trainer must now finish its step and save, if the control plane cannot say so."""
        if self._limits and self._deadline.is_near(STEPS_AHEAD * self._step_seconds + self._limits.to_save):
            return self._cap
        return None

    def is_out_of_time(self) -> bool:
        """Whether the machine must be parked now, even if the trainer has not saved."""
        return bool(self._limits and self._limits.may_park) and self._deadline.is_near(0)

    def should_park(self) -> bool:
        """Whether an attempt that only waits for the control plane has waited long enough."""
        is_long_away = self.unheard_seconds() > PATIENCE_SECONDS
        return self.is_out_of_time() or (bool(self._limits and self._limits.may_park) and is_long_away)

    def unheard_seconds(self) -> float:
        return self._deadline.unheard_seconds()

    def _move_deadline(self) -> None:
        if limits := self._limits:
            ends = [(limits.seconds, limits.cap)]
            if limits.usd is not None:
                ends.append(((limits.usd - self._fees_usd) / limits.hourly_usd * 3600, Reason.COST_CAP))
            seconds, self._cap = min(ends)
            self._deadline.move(self._given_at + seconds, PARKING_SECONDS if limits.may_park else 0)
