"""Files, stored under their SHA-256 digest. One appears whole or not at all."""

import hashlib
import io
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from flash.core.errors import NO_SPACE_ERRNOS, DiskFullError, InputError, NotFoundError, StorageError

BLOCK_BYTES = 2**20


class ArtifactStore(ABC):
    """Where files are kept. One that cannot be reached or written raises StorageError."""

    @abstractmethod
    def size(self, digest: str) -> int | None:
        """None where there is no such file."""

    @abstractmethod
    def read(self, digest: str, start: int = 0) -> Generator[bytes, None, None]: ...

    @abstractmethod
    def delete(self, digest: str) -> None: ...

    @abstractmethod
    def clear_drafts(self, before: datetime) -> None:
        """Removes what is left of uploads whose replica died."""

    @abstractmethod
    def check(self) -> None:
        """Raises unless it can be reached."""

    @abstractmethod
    def _publish(self, digest: str, blocks: Iterator[bytes]) -> None:
        """Makes the file visible, but only once `blocks` has ended without an error."""

    def has(self, digest: str) -> bool:
        return self.size(digest) is not None

    def write(self, digest: str, blocks: Iterable[bytes]) -> None:
        self._publish(digest, _checked(digest, blocks))

    def open(self, digest: str) -> IO[bytes]:
        """A file object, to be read forwards only."""
        return io.BufferedReader(_Blocks(self.read(digest)))


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size

    def close(self) -> None:
        self._blocks.close()
        super().close()


class FolderStore(ArtifactStore):
    """Files in a folder on this machine."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._drafts = root / "incoming"

    def size(self, digest: str) -> int | None:
        with _explained(), suppress(FileNotFoundError):
            return self._path(digest).stat().st_size
        return None

    def read(self, digest: str, start: int = 0) -> Generator[bytes, None, None]:
        if not self.has(digest):
            raise NotFoundError(f"there is no artifact {digest}")
        with _explained(), self._path(digest).open("rb") as file:
            file.seek(start)
            while block := file.read(BLOCK_BYTES):
                yield block

    def delete(self, digest: str) -> None:
        with _explained():
            self._path(digest).unlink(missing_ok=True)

    def clear_drafts(self, before: datetime) -> None:
        for draft in self._drafts.glob("*"):
            with _explained(), suppress(FileNotFoundError):
                if draft.stat().st_mtime < before.timestamp():
                    draft.unlink()

    def check(self) -> None:
        with _explained():
            self._drafts.mkdir(parents=True, exist_ok=True)

    def _publish(self, digest: str, blocks: Iterator[bytes]) -> None:
        self.check()
        draft = self._drafts / uuid.uuid4().hex
        path = self._path(digest)
        with _explained():
            try:
                with draft.open("wb") as file:
                    file.writelines(blocks)
                    file.flush()
                    os.fsync(file.fileno())  # Or a power cut could leave the name with half of the bytes.
                path.parent.mkdir(exist_ok=True)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def _path(self, digest: str) -> Path:
        return self._root / digest[:2] / digest


def _checked(digest: str, blocks: Iterable[bytes]) -> Iterator[bytes]:
    actual = hashlib.sha256()
    for block in blocks:
        actual.update(block)
        yield block
    if actual.hexdigest() != digest:
        raise InputError("the uploaded bytes do not match their digest")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS:
            raise DiskFullError("the control plane's disk ran out of space; `flash runs delete` frees some") from error
        raise StorageError(f"the artifact store cannot be written or read: {error.strerror}") from error
