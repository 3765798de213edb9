"""The folder in which a run's inputs are laid out for the trainer, and in which it leaves its files."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from flash.core.wire import TRAINED_FILE


@dataclass(frozen=True)
class Workspace:
    """The paths in one attempt's folder."""

    root: Path

    @property
    def assignment(self) -> Path:
        return self.root / "assignment.json"

    @property
    def package(self) -> Path:
        return self.root / "package.tar.gz"

    @property
    def code(self) -> Path:
        """The environment's own archive, on the user's machine."""
        return self.root / "code.tar.gz"

    @property
    def secrets(self) -> Path:
        return self.root / "secrets.json"

    @property
    def environment(self) -> Path:
        return self.root / "environment"

    @property
    def resume(self) -> Path:
        return self.root / "resume"

    @property
    def best(self) -> Path:
        return self.root / "best"

    @property
    def init(self) -> Path:
        return self.root / "init"

    @property
    def teacher(self) -> Path:
        return self.root / "teacher"

    @property
    def verdict(self) -> Path:
        return self.root / "verdict"

    @property
    def prompt_files(self) -> Path:
        """Those that each checkpoint gets a copy of."""
        return self.root / "prompt-files"

    @property
    def cache(self) -> Path:
        """What the trainer's libraries compile. It is this attempt's alone, since a host may serve others too."""
        return self.root / "cache"

    @property
    def models(self) -> Path:
        return self.root / "models"

    def model(self, path: str) -> Path:
        """The copy of the folder that was uploaded from `path` on the user's machine."""
        return self.models / f"model_{hashlib.sha256(path.encode()).hexdigest()[:12]}"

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
