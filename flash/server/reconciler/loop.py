"""The reconciler's threads. Each provider has one of its own, so a slow one holds up no other."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from sqlalchemy import select

from flash.core.states import RunState
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import DEPLOYED, DeploymentRow
from flash.server.db.tables.runs import OPEN, MachineRow, RunRow
from flash.server.metrics import RECONCILER_ERRORS
from flash.server.reconciler.billing_sync import BillingSync
from flash.server.reconciler.deadlines import Deadlines
from flash.server.reconciler.deployment_caps import DeploymentCaps
from flash.server.reconciler.garbage_collection import GarbageCollector
from flash.server.reconciler.leases import expire_leases
from flash.server.reconciler.machine_sync import MachineSync, note_stranded
from flash.server.reconciler.scale_to_zero import ScaleToZero
from flash.server.reconciler.termination import Terminator
from flash.server.scheduler.provider_proxy import ProviderProxy
from flash.server.scheduler.scheduler import Scheduler

TICK_SECONDS = 0.25
SHARED_TICK_SECONDS = 1
# After a call to a provider that took longer, its machines are ended before the next call begins.
SLOW_SECONDS = 1

logger = logging.getLogger(__name__)


class Reconciler:
    """Makes the machines match the database."""

    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._pause = SHARED_TICK_SECONDS if plane.shared else TICK_SECONDS
        self._deadlines = Deadlines(plane)
        self._deployment_caps = DeploymentCaps(plane)
        self._garbage = GarbageCollector(plane)
        self._scale_to_zero = ScaleToZero(plane)
        self._answered = threading.Event()
        self._proxies = {name: ProviderProxy(one, plane.clock, self._answered) for name, one in plane.providers.items()}
        self._loops = {name: _ProviderLoop(plane, proxy) for name, proxy in self._proxies.items()}
        self._scheduler = Scheduler(plane, self._proxies)

    def start(self, stop: threading.Event) -> list[threading.Thread]:
        ticks = {"deadlines": self._supervise, "cleaning": self._garbage.step}
        ticks["scheduler"] = partial(self._schedule, wait=partial(self._answered.wait, self._pause))
        threads = [_start(name, tick, stop, self._pause) for name, tick in ticks.items()]
        for name, loop in self._loops.items():  # It spends its pause on the scheduler's calls.
            threads.append(_start(name, partial(loop.tick, stop, self._pause), stop, pause=0))
        return threads

    def tick(self) -> None:
        """One turn of every thread, in this one."""
        self._supervise()
        self._garbage.step()
        for loop in self._loops.values():
            loop.sync()
        self._schedule(wait=self._make_calls)
        self._make_calls()

    def has_work(self) -> bool:
        with self._plane.reads.begin() as session:
            queued = session.scalar(select(RunRow.id).where(RunRow.state == RunState.QUEUED).limit(1))
            deployed = session.scalar(select(DeploymentRow.id).where(DEPLOYED).limit(1))  # Its URL must answer.
            return bool(queued or deployed or session.scalar(select(MachineRow.name).where(OPEN).limit(1)))

    def _supervise(self) -> None:
        self._deadlines.step()
        expire_leases(self._plane, self._deadlines.listening_since)
        self._deployment_caps.step(self._deadlines.listening_since)
        self._scale_to_zero.step()
        note_stranded(self._plane)

    def _schedule(self, wait: Callable[[], object]) -> None:
        """A second step follows the first answers, so that a quick provider's offers are used in the same turn."""
        self._answered.clear()
        self._scheduler.step()
        if any(proxy.searches for proxy in self._proxies.values()):
            wait()
            self._scheduler.step()

    def _make_calls(self) -> None:
        for loop in self._loops.values():
            while loop.call_next(timeout=0):
                pass


class _ProviderLoop:
    """Makes all the reconciler's calls to one provider, so a listing never overlaps a launch."""

    def __init__(self, plane: ControlPlane, proxy: ProviderProxy) -> None:
        self._clock = plane.clock
        self._proxy = proxy
        self._machines = MachineSync(plane, proxy.provider)
        self._terminator = Terminator(plane, proxy.provider)
        self._billing = BillingSync(plane, proxy.provider)

    def tick(self, stop: threading.Event, seconds: float) -> None:
        self.sync()
        deadline = time.monotonic() + seconds
        while not stop.is_set() and time.monotonic() < deadline:
            self.call_next(timeout=max(deadline - time.monotonic(), 0))

    def sync(self) -> None:
        self._terminator.step()
        self._terminator.sweep(self._machines.step())
        self._billing.step()

    def call_next(self, timeout: float) -> bool:
        began_at = self._clock()
        has_called = self._proxy.call_next(timeout)
        if has_called and (self._clock() - began_at).total_seconds() > SLOW_SECONDS:
            self._terminator.step()
        return has_called


def _start(name: str, tick: Callable[[], None], stop: threading.Event, pause: float) -> threading.Thread:
    def repeat() -> None:
        while not stop.is_set():
            try:
                tick()
            except Exception:
                RECONCILER_ERRORS.labels(name).inc()
                logger.exception("reconciling failed; trying again")
                stop.wait(5)
            stop.wait(pause)

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    return thread
