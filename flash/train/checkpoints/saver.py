"""Writes checkpoints while training goes on, one at a time, and tells the worker of each."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from flash.common.workspace import Workspace
from flash.core.alerts import Best
from flash.core.events import Saved
from flash.core.ids import file_digest
from flash.core.wire import TRAINED_FILE
from flash.train.checkpoints.state import STATE_FILE, TrainerState
from flash.train.exits import SaveError, is_full_disk
from flash.train.reporter import Reporter


@dataclass
class PendingCheckpoint:
    """A checkpoint whose folder is there, and whose files are yet to be written."""

    step: int
    folder: Path
    final: bool
    best: Best | None
    writers: list[Callable[[Path], object]] = field(default_factory=list)
    """Each is called with the folder, in order, while training goes on. So it must hold copies."""

    def add_text(self, name: str, text: str) -> None:
        self.writers.append(lambda folder: (folder / name).write_text(text, encoding="utf-8"))


class Saver:
    """`trained` holds the hashes of the inputs that the run or an ancestor trains on."""

    def __init__(self, workspace: Workspace, reporter: Reporter, last_step: int, trained: set[str]) -> None:
        self.last_step = last_step
        self._workspace = workspace
        self._reporter = reporter
        self._trained = trained
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def reserve(self, state: TrainerState, final: bool) -> PendingCheckpoint:
        """Waits for the last checkpoint, and for room on the disk."""
        self.last_step = state.step
        self.finish()
        while self._is_far_ahead_of_uploads():
            self._reporter.warn_once(
                "training waits until the server has taken earlier checkpoints: the disk is filling"
            )
            self._reporter.tick()
            time.sleep(0.2)
        checkpoint = PendingCheckpoint(state.step, self._workspace.checkpoint(state.step), final, state.best_now)
        checkpoint.folder.mkdir(exist_ok=True)
        checkpoint.add_text(STATE_FILE, state.model_dump_json())
        return checkpoint

    def write(self, checkpoint: PendingCheckpoint) -> None:
        self._writing = self._thread.submit(self._write, checkpoint)

    def check(self) -> None:
        """Raises if the last one has failed."""
        if self._writing and self._writing.done():
            self.finish()

    def finish(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def _write(self, checkpoint: PendingCheckpoint) -> None:
        folder = checkpoint.folder
        try:
            for write in checkpoint.writers:
                write(folder)
            (folder / TRAINED_FILE).write_text("\n".join(sorted(self._trained)))
            for file in self._workspace.prompt_files.glob("*"):
                shutil.copyfile(file, folder / file.name)
        except Exception as error:
            if not is_full_disk(error):
                raise
            shutil.rmtree(folder, ignore_errors=True)
            raise SaveError(f"the checkpoint of step {checkpoint.step} was written") from error
        self._reporter.send(
            Saved(step=checkpoint.step, final=checkpoint.final, files=manifest(folder), best=checkpoint.best)
        )

    def _is_far_ahead_of_uploads(self) -> bool:
        """Checkpoints that wait may take about half of the room. A server on the same disk may need the rest."""
        waiting = 0
        for folder in self._workspace.checkpoints():
            with suppress(FileNotFoundError):  # It has just been uploaded.
                waiting += sum(file.stat().st_size for file in folder.iterdir())
        return waiting > shutil.disk_usage(self._workspace.root).free


def manifest(folder: Path) -> dict[str, str]:
    """The digest of each of its files."""
    return {file.name: file_digest(file) for file in sorted(folder.iterdir())}
