"""The folder in which a run's inputs are laid out for the trainer, and in which it leaves its files."""

from dataclasses import dataclass
from pathlib import Path

from flash.core.wire import TRAINED_FILE


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def assignment(self) -> Path:
        return self.root / "assignment.json"

    @property
    def package(self) -> Path:
        return self.root / "package.tar.gz"

    @property
    def environment(self) -> Path:
        return self.root / "environment"

    @property
    def resume(self) -> Path:
        return self.root / "resume"

    @property
    def init(self) -> Path:
        return self.root / "init"

    @property
    def teacher(self) -> Path:
        return self.root / "teacher"

    @property
    def verdict(self) -> Path:
        return self.root / "verdict"

    def checkpoint(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def trained_by_ancestors(self) -> set[str]:
        """The keys of every input that the starting adapter or the teacher's run has seen."""
        files = [folder / TRAINED_FILE for folder in (self.init, self.teacher)]
        return {key for file in files if file.exists() for key in file.read_text().split()}
