"""A folder with all that a run has stored which an audit reads. See docs/internals/formats.md."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from flash.core.audit_record import RECORD_FILE, Entry, Inputs, read_record
from flash.core.errors import InputError
from flash.core.events import Metrics
from flash.core.ids import Manifest, file_digest
from flash.core.wire import ADAPTER_FILES, Checkpoint, Run
from flash.spec.validation import stored_spec

INDEX_FILE = "run.json"
WEIGHTS = ADAPTER_FILES[1]

E = TypeVar("E", bound=Entry)


class Index(BaseModel):
    """The bundle's run.json: what the control plane holds of the run."""

    format: Literal[1] = 1
    run: Run
    checkpoints: list[Checkpoint]
    metrics: list[Metrics]
    init: Checkpoint | None = None
    teacher: Checkpoint | None = None
    """None also where the one that the spec names is gone."""


class BundlePart(NamedTuple):
    """A checkpoint, or the verdict's files, which have no step."""

    folder: Path
    files: Manifest
    step: int = 0

    @property
    def name(self) -> str:
        return self.folder.name

    def is_intact(self, name: str) -> bool:
        return (self.folder / name).is_file() and file_digest(self.folder / name) == self.files[name]


class AuditBundle:
    """A bundle's folder, opened."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.package = root / "package.tar.gz"
        self.init = root / "init"
        self.model = root / "model"
        try:
            self.index = Index.model_validate_json((root / INDEX_FILE).read_bytes())
        except OSError:
            raise InputError(f"{root} has no {INDEX_FILE}; `flash runs audit RUN --to DIR` writes a bundle") from None
        except ValidationError as error:
            problem = error.errors()[0]
            why = ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
            raise InputError(f"{root / INDEX_FILE} cannot be read: {why}") from None
        self.run = self.index.run
        self.spec = stored_spec(self.run.spec, lambda _: f"the spec in {root / INDEX_FILE}")
        self.checkpoints = [
            BundlePart(root / f"step-{one.step}", one.files, one.step) for one in self.index.checkpoints
        ]
        self.parts = [*self.checkpoints, BundlePart(root / "verdict", self.run.verdict_files)]

    @cached_property
    def records(self) -> dict[str, list[Entry]]:
        """By the part's name. One that cannot be read is left out: the check of the files says why."""
        found = {}
        for part in (part for part in self.parts if RECORD_FILE in part.files):
            with suppress(InputError):
                found[part.name] = read_record(part.folder / RECORD_FILE)
        return found

    def entries(self, kind: type[E]) -> Iterator[E]:
        return (entry for entries in self.records.values() for entry in entries if isinstance(entry, kind))

    def when(self, inputs: Inputs) -> str:
        """A phase of the run, as a message names it."""
        numbers = [one.number for one in self.run.attempts if one.from_step == inputs.from_step]
        return f"{inputs.phase} in attempt {numbers[-1]}" if len(self.run.attempts) > 1 and numbers else inputs.phase
