"""Sets disk space aside for SQLite, so that runs can be failed, cancelled and deleted when the disk is full."""

import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 2 * 2**20
# What a transaction finds free, while the reserve lasts. If all were freed at once, a trainer would take it.
TRANSACTION_BYTES = 2**18
NEARLY_FULL_BYTES = 32 * 2**20
REFILL_AFTER_SECONDS = 60


class DiskReserve:
    """A file that shrinks as the disk fills, and grows back when there is room."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._refill_at = 0.0

    def adjust(self) -> bool:
        """Makes room for a transaction. Returns whether the disk is nearly full."""
        with self._lock, suppress(OSError):
            size = self._size()
            spare = shutil.disk_usage(self._file.parent).free - TRANSACTION_BYTES
            if spare < 0:
                self._shrink(-spare)
            elif size < RESERVE_BYTES and time.monotonic() >= self._refill_at:
                with self._file.open("ab") as file:
                    file.write(os.urandom(min(spare, RESERVE_BYTES - size)))  # Zeros might be compressed.
            return spare < NEARLY_FULL_BYTES or time.monotonic() < self._refill_at
        return True

    def release(self) -> None:
        """After a write has failed all the same: it was large, or met a quota, which the free space does not show."""
        with self._lock, suppress(OSError):
            self._refill_at = time.monotonic() + REFILL_AFTER_SECONDS
            self._shrink(TRANSACTION_BYTES)

    def _shrink(self, by: int) -> None:
        os.truncate(self._file, max(self._size() - by, 0))

    def _size(self) -> int:
        return self._file.stat().st_size if self._file.exists() else 0
