"""A private folder of Arrow tables by key. An entry appears whole or not at all, and old ones are swept."""

import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow

from flash.data.tables.arrow import map_table, write_table

MOST_BYTES = 8 * 2**30
KEPT_SECONDS = 7 * 86_400
# What a killed process was writing goes after this long.
DRAFT_SECONDS = 3600
# An entry only saves time, so it leaves this much of the disk to what cannot be made again.
SPARE_BYTES = 2**30
_DRAFT = "draft-"
_NOTES = "notes.json"


class Entry(NamedTuple):
    """Tables by name, and a text that goes with them."""

    tables: Mapping[str, pyarrow.Table]
    notes: str


class TableCache:
    """Nothing that goes wrong here is an error: the tables can be made again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> Entry | None:
        """Its tables are mapped, not read."""
        entry = self._folder / key
        try:
            notes = (entry / _NOTES).read_text(encoding="utf-8")
            tables = {file.stem: map_table(file) for file in entry.glob("*.arrow")}
            (entry / _NOTES).touch()
        except (OSError, ValueError, pyarrow.ArrowException):
            return None
        self.sweep()
        return Entry(tables, notes)

    def put(self, key: str, entry: Entry) -> None:
        """It replaces any other of that key. One that does not fit is not stored."""
        size = sum(table.nbytes for table in entry.tables.values())
        if size > MOST_BYTES:
            return
        with suppress(OSError):
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            shutil.rmtree(self._folder / key, ignore_errors=True)
            self.sweep(room=size)
            if shutil.disk_usage(self._folder).free >= size + SPARE_BYTES:
                self._write(key, entry)

    def sweep(self, room: int = 0) -> None:
        """Remove the entries that were used longest ago, until the rest are recent and leave `room` bytes."""
        found = []
        for folder in self._folder.glob("*"):
            with suppress(OSError):  # Another process has removed it.
                files = [file.stat() for file in folder.iterdir()]
                used_at = max((file.st_mtime for file in files), default=folder.stat().st_mtime)
                found.append((used_at, sum(file.st_size for file in files), folder))
        for used_at, size, folder in sorted(found, reverse=True):
            age = time.time() - used_at
            if folder.name.startswith(_DRAFT):
                is_kept = age < DRAFT_SECONDS
            else:
                is_kept = age < KEPT_SECONDS and room + size <= MOST_BYTES
            if is_kept:
                room += size
            else:
                shutil.rmtree(folder, ignore_errors=True)

    def _write(self, key: str, entry: Entry) -> None:
        draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=self._folder))
        try:
            for name, table in entry.tables.items():
                write_table(table, draft / f"{name}.arrow")
            (draft / _NOTES).write_text(entry.notes, encoding="utf-8")
            draft.rename(self._folder / key)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
