"""Digests of the files that an attempt reads. Large ones are hashed in threads, while training goes on."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from flash.chat.model_source import ModelSource
from flash.client.model_files import model_files
from flash.common.package_contents import CODE
from flash.common.workspace import Workspace
from flash.core.audit_record import Inputs, spec_digest
from flash.core.errors import InputError
from flash.core.ids import file_digest
from flash.core.wire import ADAPTER_FILES, Assignment

THREADS = 4
LARGE_BYTES = 32 * 2**20

Pending = dict[str, Future[str]]


@dataclass
class Fingerprints:
    """Takes the digests of the package, the code, the models and the adapters at the start of each phase."""

    assignment: Assignment
    workspace: Workspace
    from_step: int
    model: ModelSource
    teacher: ModelSource | None
    rows: dict[str, str]
    _threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(THREADS))
    _known: dict[tuple[object, ...], Future[str]] = field(default_factory=dict)
    """A copy by `dataclasses.replace` shares these two, so a sweep's trials hash the model once."""

    def __post_init__(self) -> None:
        self.at_set_up = self.take("set-up")
        """Every record begins with these, so that a resumed run can be held against them."""

    def take(self, phase: str) -> Callable[[], Inputs]:
        """The function that it returns waits for the large files."""
        workspace = self.workspace
        assignment = self.assignment
        code = workspace.environment / CODE
        roles = {role: getattr(workspace, role) / ADAPTER_FILES[1] for role in ("resume", "init", "teacher")}
        with_weights = not assignment.spec.get("train", {}).get("teacher_url")
        pending = {
            "package": self._begin({"": workspace.package}),
            "code": self._begin({file.relative_to(code).as_posix(): file for file in sorted(code.rglob("*.py"))}),
            "model": self._begin(_by_name(files_of(self.model))),
            "teacher": self._begin(_by_name(files_of(self.teacher, with_weights) if self.teacher else ())),
            "adapters": self._begin(roles),
        }
        known = {"run": assignment.run, "from_step": self.from_step, "phase": phase, "rows": self.rows}

        def finish() -> Inputs:
            # A file that has gone is left out, which an audit then reports.
            found = {
                part: {name: one.result() for name, one in some.items() if not one.exception()}
                for part, some in pending.items()
            }
            package = found.pop("package").get("", "0" * 64)
            return Inputs.model_validate(known | found | {"package": package, "spec": spec_digest(assignment.spec)})

        return finish

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _begin(self, files: Mapping[str, Path]) -> Pending:
        return {name: self._digest(file) for name, file in files.items() if file.is_file()}

    def _digest(self, file: Path) -> Future[str]:
        """A large file is read again only if it has been written to."""
        status = file.stat()
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if status.st_size < LARGE_BYTES:
            self._known[key] = Future()
            try:
                self._known[key].set_result(file_digest(file))
            except OSError as error:
                self._known[key].set_exception(error)
        elif key not in self._known:
            self._known[key] = self._threads.submit(file_digest, file)
        return self._known[key]


def folder_of(source: ModelSource) -> Path | None:
    """Where its files lie on this machine."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    if Path(source.name).is_dir():
        return Path(source.name)
    try:
        config = try_to_load_from_cache(source.name, "config.json", revision=source.revision)
    except HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def files_of(source: ModelSource, with_weights: bool = True) -> list[Path]:
    """None for a folder that is laid out in a way of its own."""
    try:
        folder = folder_of(source)
        return model_files(folder, source.trust_remote_code, with_weights) if folder else []
    except (InputError, OSError):
        return []


def _by_name(files: Iterable[Path]) -> dict[str, Path]:
    return {file.name: file for file in files}
