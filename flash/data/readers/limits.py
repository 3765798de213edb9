"""The limits that keep a data file from exhausting memory. docs/data-files.md states them."""

import gzip
import io
from pathlib import Path
from typing import Any

# With its inline images: over three of the largest, or 64 screenshots of a megabyte.
LONGEST_ROW = 100_000_000
ROW_TOO_LONG = f"a row is over the limit of {LONGEST_ROW:,} characters; split it, or name its images by their paths"
# Holds the largest image. It also bounds the memory that a quote left open can take.
LONGEST_CELL = 2**25
MOST_SHEET_CELLS = 20_000_000
# Logs that repeat a long system prompt in every row shrink about a hundredfold.
MOST_SWELLING = 300
FREE_BYTES = 32 * 2**20
SWOLLEN = f"it unpacks to over {MOST_SWELLING} times its size, the limit beyond the first {FREE_BYTES // 2**20} MiB"
# Parquet and xlsx store a repeated value once, so there such logs shrink a thousandfold.
SHORT_VALUE_BYTES = 200_000
SHORT_VALUE_DISCOUNT = 10


class SwollenError(OSError):
    """A gzip file has passed the limit."""


def is_swollen(packed: int, unpacked: int) -> bool:
    """By sizes in bytes."""
    return unpacked > FREE_BYTES + MOST_SWELLING * packed


class BoundedGzip(io.RawIOBase):
    """A gzip file's content, which raises SwollenError as soon as what has been read is out of proportion."""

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
        if is_swollen(self._packed.tell(), self._content.tell()):
            raise SwollenError(SWOLLEN)
        return count

    def close(self) -> None:
        self._packed.close()
        super().close()
