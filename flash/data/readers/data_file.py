"""The file that a reader works on: opens it, and counts what is skipped in it."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import IO

from flash.common.text import CODE_FENCE, UNKNOWN_ENCODING, as_text, detect_encoding
from flash.core.wording import counted
from flash.data.location import LocatedError, SourceLocation
from flash.data.readers.limits import LONGEST_ROW, ROW_TOO_LONG, BoundedGzip

_WORD_BEYOND_ASCII = re.compile(r"\w{0,20}[^\x00-\x7f]{1,20}\w{0,20}")


def format_of(path: Path) -> str:
    """The suffix, in lower case and seen through `.gz`. Parquet and xlsx are compressed already."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    return ".gz" if name.endswith(".gz") and suffix in (".parquet", ".xlsx") else suffix


def open_unzipped(path: Path) -> IO[bytes]:
    # By content, since a browser may unpack a download and keep its name.
    with path.open("rb") as stream:
        is_gzip = stream.read(3) == b"\x1f\x8b\x08"
    return io.BufferedReader(BoundedGzip(path), 2**16) if is_gzip else path.open("rb")


@dataclass
class DataFile:
    path: Path
    name: str
    note: Callable[[SourceLocation, str], None]
    columns: frozenset[str]
    encoding: str | None = None
    """Of a text file. Unset, it is detected."""
    _skipped: Counter[str] = field(default_factory=Counter)
    _first_skipped: dict[str, SourceLocation] = field(default_factory=dict)

    def error(self, cause: str, line: int | None = None) -> LocatedError:
        return LocatedError(SourceLocation(self.name, line), cause)

    def count_hinted(self, names: Iterable[str]) -> int:
        return len(self.columns.intersection(name.strip().casefold() for name in names))

    def skip(self, where: SourceLocation, noun: str) -> None:
        self._skipped[noun] += 1
        self._first_skipped.setdefault(noun, where)

    def note_skipped(self) -> None:
        for noun, times in self._skipped.items():
            self.note(self._first_skipped[noun], f"skipped {counted(times, noun)}")

    def open_bytes(self) -> IO[bytes]:
        return open_unzipped(self.path)

    @contextmanager
    def open_text(self) -> Iterator[io.TextIOWrapper]:
        with self.open_bytes() as stream:
            encoding = self.encoding or detect_encoding(stream)
            if encoding is None:
                raise self.error(f'{UNKNOWN_ENCODING}, or name it under [environment], as in encoding = "cp1252"')
            with as_text(stream, encoding) as text:
                if not (self.encoding or encoding.startswith(("utf", "ascii"))):
                    self._note_code_page(text)
                yield text

    def lines(self, text: IO[str], first: int = 1) -> Iterator[str]:
        """From where the text stands, which is at line `first`. One over the limit is an error, and is not read."""
        for number in count(first):
            line = text.readline(LONGEST_ROW + 1)
            if not line:
                return
            if len(line) > LONGEST_ROW:
                raise self.error(ROW_TOO_LONG, number)
            yield line

    def _note_code_page(self, text: io.TextIOWrapper) -> None:
        """A few words show at a glance whether the guess is right."""
        piece = next((piece for piece in iter(lambda: text.read(2**12), "") if not piece.isascii()), "")
        words = " ".join(_WORD_BEYOND_ASCII.findall(piece)[:3])
        advice = "if that is wrong, set environment.encoding"
        self.note(SourceLocation(self.name), f"not UTF-8, so read as {text.encoding}, which gives `{words}`; {advice}")
        text.seek(0)

    def refuse_stand_ins(self) -> None:
        """What a failed clone, download or paste leaves in place of the data."""
        with self.open_bytes() as stream:
            start = stream.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
        if start.startswith(b"version https://git-lfs"):
            raise self.error("this is a Git LFS pointer, not the data; run `git lfs pull`", 1)
        if start.startswith((b"<!doctype html", b"<html")):
            raise self.error("this is an HTML page, not the data; download the raw file", 1)
        if start.startswith(b"```") and format_of(self.path) != ".txt":
            raise self.error(CODE_FENCE, 1)
