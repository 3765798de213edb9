"""The image files that rows name by path: where they are looked for, and how they travel with their data file."""

import hashlib
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from flash.core.errors import InputError
from flash.core.images import MAX_BYTES

BUNDLE = ".images.zip"
"""Lies beside a data file in a run's package, which may hold far fewer files than a dataset has images."""


class MissingError(InputError):
    pass


class ImageFolder:
    def __init__(self, base: Path, limit: Path | None = None, name: str = "the data file's folder") -> None:
        """Paths start at `base`, and stay within `limit`."""
        self._base = base
        self._limit = (limit or base).resolve()
        self._name = name

    def read(self, path: str) -> bytes:
        try:
            # A Mac takes both spellings of an accent for one name, so its rows and its files may differ.
            spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
            found = next((one for one in spellings if (self._base / one).exists()), path)
            if not (file := (self._base / found).resolve()).is_relative_to(self._limit):
                raise MissingError(f"it lies outside {self._name}, or a link leads there; only files inside can ship")
            if not file.is_file():
                raise MissingError(f"there is no such file in {self._name}")
            with file.open("rb") as content:
                return content.read(MAX_BYTES + 1)  # Enough to be refused for its size.
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"it cannot be read ({getattr(error, 'strerror', None) or error})") from None


class ImageBundle:
    """Holds, for each path as a row spells it, the file or the reason why there is none."""

    def __init__(self, file: Path) -> None:
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise InputError("the images in the run's package are damaged") from None

    @staticmethod
    def write(file: Path, folder: ImageFolder, paths: Iterable[str]) -> None:
        with zipfile.ZipFile(file, "w") as bundle:
            for path in paths:
                try:  # A ZipInfo has a fixed date, so the same images give the same package.
                    bundle.writestr(zipfile.ZipInfo(_entry(path)), folder.read(path))
                except InputError as error:
                    bundle.writestr(zipfile.ZipInfo(f"{_entry(path)}.fault"), str(error))

    def read(self, path: str) -> bytes:
        if (data := self._content(_entry(path))) is not None:
            return data
        fault = self._content(f"{_entry(path)}.fault") or b"no row of the data file names it, so it did not ship"
        raise MissingError(fault[:300].decode(errors="replace"))

    def _content(self, name: str) -> bytes | None:
        try:
            with self._zip.open(name) as content:
                return content.read(MAX_BYTES + 1)
        except KeyError:
            return None
        except (zipfile.BadZipFile, zlib.error, EOFError):
            raise InputError("its copy in the run's package is damaged") from None


class ImageFiles:
    def __init__(self, data_file: Path | None, environment: Path | None = None) -> None:
        """Looks beside the data file, then in the environment's folder."""
        name = "the environment's folder"
        self._places: Sequence[ImageFolder | ImageBundle] = [ImageFolder(environment, name=name)] if environment else []
        if data_file and environment and data_file.is_relative_to(environment):
            self._places = [ImageFolder(data_file.parent, environment, name), *self._places]
        elif data_file:
            bundle = data_file.with_name(BUNDLE)
            self._places = [ImageBundle(bundle) if bundle.is_file() else ImageFolder(data_file.parent), *self._places]

    def read(self, path: str) -> bytes:
        faults = []
        for place in self._places:
            try:
                return place.read(path)
            except MissingError as error:
                faults.append(error)
        raise faults[0]


def _entry(path: str) -> str:
    return hashlib.sha256(path.encode(errors="replace")).hexdigest()[:32]
