"""The file that a reader works on, and the limits that keep it from exhausting memory.

See docs/reference/datasets.md.
"""

import gzip
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import IO, Any

from flash.common.text import CODE_FENCE, UNKNOWN_ENCODING, as_text, detect_encoding
from flash.core.wording import counted
from flash.data.location import LocatedError, SourceLocation

# With its inline images: over three of the largest, or 64 screenshots of a megabyte.
MAX_ROW_CHARS = 100_000_000
ROW_TOO_LONG = f"a row is over the limit of {MAX_ROW_CHARS:,} characters; split it, or name its images by their paths"
# Holds the largest image. It also bounds the memory that a quote left open can take.
MAX_CELL_CHARS = 2**25
MAX_SHEET_CELLS = 20_000_000
# Logs that repeat a long system prompt in every row shrink about a hundredfold.
MAX_COMPRESSION_RATIO = 300
FREE_BYTES = 32 * 2**20
OVER_UNPACK_LIMIT = (
    f"it unpacks to over {MAX_COMPRESSION_RATIO} times its size, the limit beyond the first {FREE_BYTES // 2**20} MiB"
)
# Parquet and xlsx store a repeated value once, so there such logs shrink a thousandfold.
SHORT_VALUE_BYTES = 200_000
SHORT_VALUE_DISCOUNT = 10

DOCUMENT_FORMATS = (".txt", ".md", ".markdown")
_NAME_THE_ENCODING = (
    'or name it under [environment]. For Excel in Western languages, that is encoding = "cp1252" for its plain CSV, '
    '"cp850" for CSV (MS-DOS), and "mac_roman" for CSV (Macintosh)'
)
_WORD_BEYOND_ASCII = re.compile(r"\w{0,20}[^\x00-\x7f]{1,20}\w{0,20}")


def format_of(path: Path) -> str:
    """The suffix, in lower case and seen through `.gz`. Parquet and xlsx are compressed already."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    return ".gz" if name.endswith(".gz") and suffix in (".parquet", ".xlsx") else suffix


def open_unzipped(path: Path) -> IO[bytes]:
    """Open a file, through gzip if its content says so: a browser may unpack a download and keep its name."""
    with path.open("rb") as stream:
        is_gzip = stream.read(3) == b"\x1f\x8b\x08"
    return io.BufferedReader(BoundedGzip(path), 2**16) if is_gzip else path.open("rb")


@dataclass
class DataFile:
    """A file being read. `note` is told what was assumed or skipped; `columns` are names that its header may hold."""

    path: Path
    name: str
    note: Callable[[SourceLocation, str], None] = lambda where, text: None
    columns: frozenset[str] = frozenset()
    encoding: str | None = None
    """Of a text file. Unset, it is detected."""
    _skipped: dict[str, tuple[SourceLocation, int]] = field(default_factory=dict)

    def error(self, cause: str, line: int | None = None) -> LocatedError:
        return LocatedError(SourceLocation(self.name, line), cause)

    def count_hinted(self, names: Iterable[str]) -> int:
        return len(self.columns.intersection(name.strip().casefold() for name in names))

    def skip(self, where: SourceLocation, noun: str) -> None:
        first, times = self._skipped.get(noun, (where, 0))
        self._skipped[noun] = (first, times + 1)

    def note_skipped(self) -> None:
        for noun, (first, times) in self._skipped.items():
            self.note(first, f"skipped {counted(times, noun)}")

    @contextmanager
    def open_text(self) -> Iterator[io.TextIOWrapper]:
        with open_unzipped(self.path) as stream:
            encoding = self.encoding or detect_encoding(stream)
            if encoding is None:
                raise self.error(f"{UNKNOWN_ENCODING}, {_NAME_THE_ENCODING}")
            with as_text(stream, encoding) as text:
                if not (self.encoding or encoding.startswith(("utf", "ascii"))):
                    self._note_code_page(text)
                yield text

    def lines(self, text: IO[str], first: int = 1) -> Iterator[str]:
        """From where the text stands, which is at line `first`. One over the limit is an error, and is not read."""
        for number in count(first):
            line = text.readline(MAX_ROW_CHARS + 1)
            if not line:
                return
            if len(line) > MAX_ROW_CHARS:
                raise self.error(ROW_TOO_LONG, number)
            yield line

    def _note_code_page(self, text: io.TextIOWrapper) -> None:
        """A few words show at a glance whether the guess is right."""
        piece = next((piece for piece in iter(lambda: text.read(2**12), "") if not piece.isascii()), "")
        words = " ".join(_WORD_BEYOND_ASCII.findall(piece)[:3])
        advice = "if that is wrong, set environment.encoding"
        self.note(SourceLocation(self.name), f"not UTF-8, so read as {text.encoding}, which gives `{words}`; {advice}")
        text.seek(0)

    def refuse_placeholders(self) -> None:
        """What a failed clone, download or paste leaves in place of the data."""
        with open_unzipped(self.path) as stream:
            start = stream.read(256).lstrip(b"\xef\xbb\xbf \t\r\n").lower()
        if start.startswith(b"version https://git-lfs"):
            raise self.error("this is a Git LFS pointer, not the data; run `git lfs pull`", 1)
        if start.startswith((b"<!doctype html", b"<html")):
            raise self.error("this is an HTML page, not the data; download the raw file", 1)
        if start.startswith(b"```") and format_of(self.path) not in DOCUMENT_FORMATS:
            raise self.error(CODE_FENCE, 1)


class UnpackLimitError(OSError):
    """A gzip file has passed the limit on its compression ratio."""


def exceeds_unpack_limit(packed: int, unpacked: int) -> bool:
    """Whether these sizes in bytes are those of a decompression bomb."""
    return unpacked > FREE_BYTES + MAX_COMPRESSION_RATIO * packed


class BoundedGzip(io.RawIOBase):
    """A gzip file's content, which raises UnpackLimitError as soon as what has been read is out of proportion."""

    def __init__(self, path: Path) -> None:
        self._packed = path.open("rb")
        self._content = gzip.GzipFile(fileobj=self._packed)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._content.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._content.readinto(memoryview(buffer)[: 2**20])
        if exceeds_unpack_limit(self._packed.tell(), self._content.tell()):
            raise UnpackLimitError(OVER_UNPACK_LIMIT)
        return count

    def close(self) -> None:
        self._packed.close()
        super().close()


class RepeatCounter:
    """Counts the values that a file stores once and repeats, and refuses it once they unpack to over the limit."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._packed = file.path.stat().st_size
        self._counted = 0.0

    def add(self, lengths: Any) -> None:
        """`lengths` is a numpy array, with a value's bytes for each time that it is used."""
        is_long = lengths > SHORT_VALUE_BYTES
        self._counted += lengths[is_long].sum() + lengths[~is_long].sum() / SHORT_VALUE_DISCOUNT
        self.require_room(self._counted)

    def require_room(self, counted: float) -> None:
        """For so many bytes, of which the short values' are discounted already."""
        if exceeds_unpack_limit(self._packed, int(counted)):
            advice = "shorten what its rows repeat, or give a shared system prompt as environment.system"
            raise self._file.error(f"with its repeated values written out, {OVER_UNPACK_LIMIT}; {advice}")
