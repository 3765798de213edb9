"""The file that a reader works on: opens it, and counts what is skipped in it."""

import gzip
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from flash.core.text import as_text
from flash.core.wording import counted
from flash.envs.place import Place, PlacedError


def format_of(path: Path) -> str:
    """The suffix, in lower case and seen through `.gz`. Parquet and xlsx are compressed already."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    return ".gz" if name.endswith(".gz") and suffix in (".parquet", ".xlsx") else suffix


@dataclass
class DataFile:
    path: Path
    name: str
    note: Callable[[Place, str], None]
    columns: frozenset[str]
    _skipped: Counter[str] = field(default_factory=Counter)
    _first_skipped: dict[str, Place] = field(default_factory=dict)

    def error(self, cause: str, line: int | None = None) -> PlacedError:
        return PlacedError(Place(self.name, line), cause)

    def count_hinted(self, names: Iterable[str]) -> int:
        return len(self.columns.intersection(name.strip().casefold() for name in names))

    def skip(self, where: Place, noun: str) -> None:
        self._skipped[noun] += 1
        self._first_skipped.setdefault(noun, where)

    def note_skipped(self) -> None:
        for noun, count in self._skipped.items():
            self.note(self._first_skipped[noun], f"skipped {counted(count, noun)}")

    def open_bytes(self) -> IO[bytes]:
        # By content, since a browser may unpack a download and keep its name.
        with self.path.open("rb") as stream:
            is_gzip = stream.read(3) == b"\x1f\x8b\x08"
        return cast(IO[bytes], gzip.open(self.path)) if is_gzip else self.path.open("rb")

    @contextmanager
    def open_text(self) -> Iterator[io.TextIOWrapper]:
        with self.open_bytes() as stream:
            is_binary = stream.read(256).count(0) > 4  # A stray NUL spoils only its own row.
            stream.seek(0)
            with as_text(stream) as text:
                if is_binary and text.encoding != "utf-16":
                    raise self.error(
                        "this is not UTF-8 text (it holds NUL bytes); check its suffix, or save it as UTF-8"
                    )
                if text.encoding == "cp1252":
                    self.note(Place(self.name), "not UTF-8, so read as Windows-1252")
                yield text

    def refuse_stand_ins(self) -> None:
        """What a failed clone or download leaves in place of the data."""
        with self.open_bytes() as stream:
            start = stream.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
        if start.startswith(b"version https://git-lfs"):
            raise self.error("this is a Git LFS pointer, not the data; run `git lfs pull`", 1)
        if start.startswith((b"<!doctype html", b"<html")):
            raise self.error("this is an HTML page, not the data; download the raw file", 1)
