"""Files, stored under their SHA-256 digest. One appears whole or not at all."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator
from typing import IO

import fsspec

from flash.core.errors import InputError, NotFoundError

BLOCK_BYTES = 2**20


class ArtifactStore:
    def __init__(self, url: str) -> None:
        self._files, self._root = fsspec.url_to_fs(url, auto_mkdir=True)

    def has(self, digest: str) -> bool:
        return self._files.exists(self._path(digest))

    def write(self, digest: str, blocks: Iterable[bytes]) -> None:
        draft, actual = f"{self._root}/incoming/{uuid.uuid4().hex}", hashlib.sha256()
        try:
            with self._files.open(draft, "wb") as file:
                for block in blocks:
                    actual.update(block)
                    file.write(block)
            if actual.hexdigest() != digest:
                raise InputError("the uploaded bytes do not match their digest")
            self._files.makedirs(self._path(digest).rpartition("/")[0], exist_ok=True)
            self._files.mv(draft, self._path(digest))
        finally:
            if self._files.exists(draft):
                self._files.rm_file(draft)

    def open(self, digest: str) -> IO[bytes]:
        self._require(digest)
        return self._files.open(self._path(digest), "rb")

    def read(self, digest: str) -> Iterator[bytes]:
        self._require(digest)
        return self._blocks(digest)

    def _require(self, digest: str) -> None:
        if not self.has(digest):
            raise NotFoundError(f"there is no artifact {digest}")

    def _blocks(self, digest: str) -> Iterator[bytes]:
        with self._files.open(self._path(digest), "rb") as file:
            while block := file.read(BLOCK_BYTES):
                yield block

    def _path(self, digest: str) -> str:
        return f"{self._root}/{digest[:2]}/{digest}"
