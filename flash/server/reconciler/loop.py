"""Makes the machines match the database. Each provider has a thread of its own, so a slow one holds up no other."""

import logging
import threading
from collections.abc import Callable

from sqlalchemy import select

from flash.core.states import RunState
from flash.providers.base import Provider
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.deployments import DEPLOYED, DeploymentRow
from flash.server.db.tables.runs import OPEN, MachineRow, RunRow
from flash.server.metrics import RECONCILER_ERRORS
from flash.server.reconciler.deadlines import Deadlines
from flash.server.reconciler.garbage_collection import GarbageCollector
from flash.server.reconciler.machine_sync import MachineSync
from flash.server.reconciler.scale_to_zero import ScaleToZero
from flash.server.reconciler.stranded import note_stranded
from flash.server.reconciler.termination import Terminator
from flash.server.scheduler.scheduler import Board, Scheduler

TICK_SECONDS = 0.25
SHARED_TICK_SECONDS = 1

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane, self._deadlines, self._cleaner = plane, Deadlines(plane), GarbageCollector(plane)
        self._idling = ScaleToZero(plane)
        board: Board = {}
        self._keepers = {name: _Keeper(plane, provider, board) for name, provider in plane.providers.items()}

    def start(self, stop: threading.Event) -> list[threading.Thread]:
        ticks = {"deadlines": self._supervise, "cleaning": self._cleaner.step}
        ticks |= {name: keeper.tick for name, keeper in self._keepers.items()}
        pause = SHARED_TICK_SECONDS if self._plane.shared else TICK_SECONDS
        threads = [
            threading.Thread(target=_repeat, args=[tick, stop, pause], name=name, daemon=True)
            for name, tick in ticks.items()
        ]
        for thread in threads:
            thread.start()
        return threads

    def tick(self) -> None:
        """One turn of every thread, in this one."""
        self._supervise()
        self._cleaner.step()
        for keeper in self._keepers.values():
            keeper.tick()

    def has_work(self) -> bool:
        with self._plane.reads.begin() as session:
            queued = session.scalar(select(RunRow.id).where(RunRow.state == RunState.QUEUED).limit(1))
            deployed = session.scalar(select(DeploymentRow.id).where(DEPLOYED).limit(1))  # Its URL must answer.
            return bool(queued or deployed or session.scalar(select(MachineRow.name).where(OPEN).limit(1)))

    def _supervise(self) -> None:
        self._deadlines.step()
        self._idling.step()
        note_stranded(self._plane)


class _Keeper:
    """Makes all the reconciler's calls to one provider, so a listing never overlaps a launch."""

    def __init__(self, plane: ControlPlane, provider: Provider, board: Board) -> None:
        self._watcher, self._releaser = MachineSync(plane, provider), Terminator(plane, provider)
        self._placer = Scheduler(plane, provider, board, self._releaser.step)

    def tick(self) -> None:
        self._releaser.step()
        self._releaser.sweep(self._watcher.step())
        self._placer.step()


def _repeat(tick: Callable[[], None], stop: threading.Event, pause: float) -> None:
    while not stop.is_set():
        try:
            tick()
        except Exception:
            RECONCILER_ERRORS.labels(threading.current_thread().name).inc()
            logger.exception("reconciling failed; trying again")
            stop.wait(5)
        stop.wait(pause)
