"""Writes checkpoints while training goes on, one at a time, and tells the worker of each."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from flash.common.workspace import Workspace
from flash.core.alerts import Best
from flash.core.events import Saved
from flash.core.ids import file_digest
from flash.train.callbacks.rollout_log import RolloutLog
from flash.train.exits import SaveError, is_full_disk
from flash.train.reporter import Reporter


class Saver:
    def __init__(self, workspace: Workspace, journal: RolloutLog, reporter: Reporter) -> None:
        self._workspace, self._journal, self._reporter = workspace, journal, reporter
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def begin(
        self, step: int, final: bool, snapshot: Callable[[], Callable[[Path], None]], best: Best | None = None
    ) -> None:
        """`snapshot` copies what is to be saved, and returns the function that writes it to a folder."""
        self.finish()
        while self._is_far_ahead_of_uploads():
            self._reporter.warn_once(
                "training waits until the server has taken earlier checkpoints: the disk is filling"
            )
            self._reporter.tick()
            time.sleep(0.2)
        folder = self._workspace.checkpoint(step)
        folder.mkdir(exist_ok=True)
        self._journal.move_to(folder)
        self._writing = self._thread.submit(self._write, step, final, snapshot(), best)

    def check(self) -> None:
        """Raises if the last one has failed."""
        if self._writing and self._writing.done():
            self.finish()

    def finish(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, final: bool, write: Callable[[Path], None], best: Best | None) -> None:
        folder = self._workspace.checkpoint(step)
        try:
            write(folder)
            for file in self._workspace.prompt_files.glob("*"):
                shutil.copyfile(file, folder / file.name)
        except Exception as error:
            if not is_full_disk(error):
                raise
            shutil.rmtree(folder, ignore_errors=True)
            raise SaveError(f"the checkpoint of step {step} was written") from error
        self._reporter.send(Saved(step=step, final=final, files=manifest(folder), best=best))

    def _is_far_ahead_of_uploads(self) -> bool:
        """Checkpoints that wait may take about half of the room. The rest may be needed by a server on the same disk."""
        waiting = 0
        for folder in self._workspace.checkpoints():
            with suppress(FileNotFoundError):  # It has just been uploaded.
                waiting += sum(file.stat().st_size for file in folder.iterdir())
        return waiting > shutil.disk_usage(self._workspace.root).free


def manifest(folder: Path) -> dict[str, str]:
    return {file.name: file_digest(file) for file in sorted(folder.iterdir())}
