"""Sees the trainer's downloads from the Hub grow. The libraries that make them report nothing."""

import time
from contextlib import suppress
from pathlib import Path

from flash.common.archive import size_text

LOOK_SECONDS = 2


class DownloadWatch:
    """Watches the unfinished files in the Hub's cache."""

    def __init__(self, hub_cache: Path) -> None:
        self._hub_cache = hub_cache
        self._sizes = self._read_sizes()
        self._downloaded = 0
        self._looked_at = time.monotonic()

    def news(self) -> str | None:
        """How much has come so far, if more has since the last look."""
        if time.monotonic() - self._looked_at < LOOK_SECONDS:
            return None
        self._looked_at = time.monotonic()
        before = self._sizes
        self._sizes = self._read_sizes()
        grown = sum(max(0, size - before.get(file, 0)) for file, size in self._sizes.items())
        self._downloaded += grown
        return f"downloaded {size_text(self._downloaded)}" if grown else None

    def _read_sizes(self) -> dict[Path, int]:
        sizes = {}
        with suppress(OSError):
            for file in self._hub_cache.glob("*/blobs/*.incomplete"):
                with suppress(FileNotFoundError):  # It has just been finished.
                    sizes[file] = file.stat().st_blocks * 512  # Parts arrive out of order, so the length says little.
        return sizes
