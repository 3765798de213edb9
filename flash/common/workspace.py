"""The folder in which a run's inputs are laid out for the trainer, and in which it leaves its files."""

import hashlib
import json
from collections.abc import Mapping
from copy import copy
from pathlib import Path

from flash.common.package_contents import INIT
from flash.core.wire import TRAINED_FILE


class Workspace:
    """The paths in one attempt's folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.assignment = root / "assignment.json"
        self.package = root / "package.tar.gz"
        self.uploaded_rows = root / "rows.tar.gz"
        """The split and the tokens that the CLI made, where it has sent them."""
        self.code = root / "code.tar.gz"
        """The environment's own archive, on the user's machine."""
        self.secrets = root / "secrets.json"
        self.rendezvous = root / "rendezvous.json"
        """Where this machine meets the rest of its gang, if it has one."""
        self.environment = root / "environment"
        self.packed_adapter = self.environment / INIT
        """A PEFT adapter as it came in the package. The trainer rewrites it into `init`."""
        self.resume = root / "resume"
        self.best = root / "best"
        self.init = root / "init"
        self.teacher = root / "teacher"
        self.verdict = root / "verdict"
        self.prompt_files = root / "prompt-files"
        """Those that each checkpoint gets a copy of."""
        self.cache = root / "cache"
        """What the trainer's libraries compile. It is this attempt's alone, since a host may serve others too."""
        self.models = root / "models"

    def model(self, path: str) -> Path:
        """The copy of the folder that was uploaded from `path` on the user's machine."""
        return self.models / f"model_{hashlib.sha256(path.encode()).hexdigest()[:12]}"

    def adapter(self, checkpoint_id: str) -> Path:
        """The files of a checkpoint that answers in a job that trains nothing."""
        return self.root / "adapters" / checkpoint_id

    def trial(self, run: str) -> "Workspace":
        """That of a sweep's trial: it has checkpoints and a verdict of its own, and shares the inputs."""
        own = Workspace(self.root / "trials" / run)
        trial = copy(self)
        trial.root = own.root
        trial.resume = own.resume
        trial.best = own.best
        trial.verdict = own.verdict
        return trial

    def part(self, first_row: int) -> Path:
        """Holds a part of a prediction's rows until the worker has uploaded it."""
        return self.root / f"rows-from-{first_row}"

    def checkpoint(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def checkpoints(self) -> list[Path]:
        """Those that the worker has not yet uploaded."""
        return list(self.root.glob("step-*"))

    def read_secrets(self) -> dict[str, str]:
        return json.loads(self.secrets.read_bytes()) if self.secrets.exists() else {}

    def write_secrets(self, values: Mapping[str, str]) -> None:
        """Only the owner can read them. With no values, there is no file."""
        self.secrets.unlink(missing_ok=True)
        if values:
            self.secrets.touch(mode=0o600, exist_ok=False)
            self.secrets.write_text(json.dumps(dict(values)))

    def trained_by_ancestors(self) -> set[str]:
        """The keys of every input that the starting adapter or the teacher's run has seen."""
        files = [folder / TRAINED_FILE for folder in (self.init, self.teacher)]
        return {key for file in files if file.exists() for key in file.read_text().split()}
