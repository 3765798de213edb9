"""Carries what the trainer has compiled from one attempt to the next. A fault in that costs only time."""

import hashlib
import json
import platform
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from flash import __version__
from flash.client.worker import WorkerClient
from flash.common.archive import ArchiveCounter, ArchiveMember, size_text, unpack_archive, write_archive
from flash.common.caches import CACHE_LIMITS
from flash.core.errors import first_line
from flash.core.ids import file_digest
from flash.core.wording import counted

_LIBRARIES = ("torch", "triton", "vllm", "transformers")


class CompileCache:
    """The Triton, torch.compile and vLLM caches, kept as one archive at the control plane."""

    def __init__(self, client: WorkerClient, folder: Path, log: Callable[[str], None]) -> None:
        self._client = client
        self._folder = folder
        self._log = log
        self._fetched = folder.with_suffix(".fetched")
        self._archive = folder.with_suffix(".tar.gz")
        self._known: set[str] = set()
        """The files that were fetched, or have been stored since."""
        self._busy = threading.Lock()

    def fetch(self) -> bool:
        """Whether there was one. It is laid out beside its folder, since the trainer may start without waiting."""
        with self._best_effort("fetched"):
            if not self._client.download_cache(versions(), self._archive):
                return False
            unpack_archive(self._archive, self._fetched, CACHE_LIMITS)
            for group in self._fetched.rglob("__grp__*.json"):
                _relocate_group(group, self._folder / group.parent.relative_to(self._fetched))
            return True
        shutil.rmtree(self._fetched, ignore_errors=True)
        return False

    def adopt(self) -> bool:
        """Puts what was fetched in its place."""
        with self._best_effort("used"):
            self._known = _files(self._fetched.rename(self._folder))
            self._log(f"Compile cache: {counted(len(self._known), 'file')} from earlier runs")
        return bool(self._known)

    def save(self) -> None:
        """Uploads it, if it has grown."""
        with self._best_effort("stored"):
            names = _files(self._folder)
            if names <= self._known:
                return
            members = [ArchiveMember.of(name, self._folder / name) for name in sorted(names)]
            counter = ArchiveCounter(CACHE_LIMITS)
            for member in members:
                counter.add(member.name, member.size)
            with self._archive.open("wb") as file:
                write_archive(file, members, level=1)
            size = self._archive.stat().st_size
            if size > CACHE_LIMITS.packed:
                raise CACHE_LIMITS.exceeded(f"{size_text(CACHE_LIMITS.packed)} compressed")
            self._client.upload_cache(versions(), self._archive, file_digest(self._archive))
            self._known = names
            self._log(f"Compile cache: stored {counted(len(names), 'file')}, {size_text(size)}")

    @contextmanager
    def _best_effort(self, done: str) -> Iterator[None]:
        with self._busy:
            try:
                yield
            except Exception as error:
                self._log(f"The compile cache could not be {done}: {first_line(error)}")
            finally:
                self._archive.unlink(missing_ok=True)


def versions() -> str:
    """A digest of all that decides whether compiled code can be loaded here."""
    found = [__version__, platform.python_version(), platform.machine(), *platform.libc_ver()]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return hashlib.sha256(json.dumps(found).encode()).hexdigest()


def _files(folder: Path) -> set[str]:
    """Without those that are still being written: Triton does that in tmp.*, and Inductor in *.tmp."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.as_posix() for path in paths if not any(map(_is_temporary, path.parts))}


def _is_temporary(name: str) -> bool:
    return name.startswith("tmp.") or name.endswith((".tmp", ".lock"))


def _relocate_group(group: Path, folder: Path) -> None:
    """Triton lists a kernel's files by absolute path. Without the list it compiles; with a bad one it crashes."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        names = {key: Path(path).name for key, path in json.loads(group.read_bytes())["child_paths"].items()}
        if all((group.parent / name).is_file() for name in names.values()):
            group.write_text(json.dumps({"child_paths": {key: str(folder / name) for key, name in names.items()}}))
            return
    group.unlink()
