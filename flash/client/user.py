"""The client that a user's key opens."""

from pathlib import Path

from flash.client.connection import Connection
from flash.core.errors import NotFoundError
from flash.core.events import Metrics
from flash.core.ids import CheckpointRef, file_digest, is_run_id
from flash.core.lineage import pick_checkpoint
from flash.core.settings import Device
from flash.core.spec import RunSpec
from flash.core.wire import Checkpoint, LogLine, LogPage, Run, Submission


class Client(Connection):
    def submit(self, spec: RunSpec, package: Path, device: Device | None = None) -> Run:
        submission = Submission(spec=spec.to_tables(), package=file_digest(package), device=device)
        self.upload(package, submission.package)
        return Run(**self.call("POST", "/runs", repeatable=False, json=submission.model_dump()))

    def runs(self) -> list[Run]:
        return [Run(**run) for run in self.call("GET", "/runs")]

    def run(self, run: str) -> Run:
        return Run(**self.call("GET", _path(run)))

    def log(self, run: str, offset: int = 0) -> tuple[list[LogLine], int]:
        """Every line after `offset`, and the offset from which to read on."""
        lines: list[LogLine] = []
        while (page := LogPage(**self.call("GET", f"{_path(run)}/logs", params={"offset": offset}))).lines:
            lines += page.lines
            offset = page.offset
        return lines, offset

    def metrics(self, run: str) -> list[Metrics]:
        return self.call("GET", f"{_path(run)}/metrics")

    def checkpoints(self, run: str) -> list[Checkpoint]:
        return [Checkpoint(**checkpoint) for checkpoint in self.call("GET", f"{_path(run)}/checkpoints")]

    def checkpoint(self, reference: CheckpointRef) -> Checkpoint:
        return pick_checkpoint(reference, self.checkpoints(reference.run))

    def cancel(self, run: str) -> Run:
        return Run(**self.call("POST", f"{_path(run)}/cancel"))

    def resume(self, run: str) -> Run:
        return Run(**self.call("POST", f"{_path(run)}/resume", repeatable=False))


def _path(run: str) -> str:
    if not is_run_id(run):
        raise NotFoundError(f"there is no run `{run}`; `flash runs list` shows the ids")
    return f"/runs/{run}"
