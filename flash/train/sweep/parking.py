"""Keeps a trial's checkpoints on the machine while other trials train. The worker deletes each that it has uploaded."""

import shutil
from functools import partial
from pathlib import Path

from flash.common.workspace import Workspace
from flash.train.callbacks.base import Callback
from flash.train.checkpoints.saver import PendingCheckpoint


class Parking(Callback):
    """Leaves the trial's workspace as a worker lays it out for a resume. It must be the last callback."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._latest = workspace.root / "latest"

    def on_save(self, checkpoint: PendingCheckpoint) -> None:
        for target in (self._latest, *([self._workspace.best] if checkpoint.best else [])):
            checkpoint.writers.append(partial(_copy, target=target))

    def finish(self) -> None:
        """Not sooner, since the audit's record holds the digest of the checkpoint that was resumed from."""
        if self._latest.exists():
            shutil.rmtree(self._workspace.resume, ignore_errors=True)
            self._latest.rename(self._workspace.resume)


def _copy(folder: Path, target: Path) -> None:
    shutil.copytree(folder, target, dirs_exist_ok=True)
