"""Uploads a trainer's checkpoints and results, in the order in which it made them."""

import shutil
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from flash.client.worker import WorkerClient
from flash.common.retries import Outage
from flash.common.workspace import Workspace
from flash.core.errors import DiskFullError, FlashError, RefusedError
from flash.core.events import (
    PATIENCE_SECONDS,
    Ended,
    Evaluated,
    Event,
    Judged,
    Log,
    Predicted,
    Saved,
    unwrapped,
)
from flash.core.states import Reason
from flash.worker.outbox import Outbox

# How long a control plane on this machine gets to free space by itself, as it does of the optimizer state before.
LOCAL_DISK_FULL_SECONDS = 5

WithFiles = Saved | Judged | Evaluated | Predicted


def folder_of(workspace: Workspace, trial: str | None, event: WithFiles) -> Path:
    """Where the trainer has left that event's files."""
    if isinstance(event, Predicted):
        return workspace.part(event.part.first)
    own = workspace.trial(trial) if trial else workspace
    return own.checkpoint(event.step) if isinstance(event, Saved) else own.verdict


class Uploads:
    """Reports each event once all its files are stored, so nobody sees a torn checkpoint. Steps go ahead of it."""

    def __init__(
        self, client: WorkerClient, workspace: Workspace, outbox: Outbox, on_stored: Callable[[WithFiles, Path], None]
    ) -> None:
        self._client = client
        self._workspace = workspace
        self._outbox = outbox
        self._on_stored = on_stored
        self._changed = threading.Condition()
        self._waiting: deque[Event] = deque()
        self._is_closed = False

    def put(self, event: Event) -> None:
        with self._changed:
            self._waiting.append(event)
            self._changed.notify()

    def close(self) -> None:
        """No more will come."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def take_back(self) -> list[Event]:
        """The events that are not yet reported. Their files are left alone from now on."""
        with self._changed:
            waiting = list(self._waiting)
            self._waiting.clear()
            return waiting

    def run(self) -> Ended | None:
        """Until it is closed and empty. Returns the attempt's ending if a file cannot be stored."""
        while told := self._next():
            trial, event = unwrapped(told)
            if not isinstance(event, WithFiles):
                self._report(told)
                continue
            folder = folder_of(self._workspace, trial, event)
            try:
                for name, digest in event.files.items():
                    self._store(folder / name, digest)
                self._report(told, (event, folder))
            except RefusedError:
                raise
            except DiskFullError:
                message = f"the control plane's disk ran out of space while {folder.name} was stored"
                return Ended(reason=Reason.DISK_FULL, message=message)
            except (FlashError, OSError) as error:
                return Ended(reason=Reason.UPLOAD_FAILED, message=f"{folder.name} could not be stored: {error}")
        return None

    def _next(self) -> Event | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            return self._waiting[0] if self._waiting else None

    def _report(self, told: Event, stored: tuple[WithFiles, Path] | None = None) -> None:
        with self._changed:
            if not self._waiting:  # It has been taken back.
                return
            if stored:
                self._on_stored(*stored)
                shutil.rmtree(stored[1])
            self._waiting.popleft()
            self._outbox.put(told)

    def _store(self, file: Path, digest: str) -> None:
        """On a disk of its own, a worker trains on while an operator makes room. It holds up no cancel for that."""
        patience = min(self._client.patience, PATIENCE_SECONDS)
        outage = Outage(LOCAL_DISK_FULL_SECONDS if self._client.is_nearby else patience)
        while True:
            try:
                return self._client.upload(file, digest)
            except DiskFullError:
                orders = self._outbox.orders
                if (orders.stop and not orders.finish_step) or not outage.wait():
                    raise
                if outage.tries == 1:
                    text = f"{file.parent.name} waits: the control plane's disk is full"
                    self._outbox.put(Log(level="warning", text=text))
