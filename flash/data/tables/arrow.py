"""Builds Arrow tables a few rows at a time, and maps them from files."""

from pathlib import Path
from typing import Any

import pyarrow

BATCH_ROWS = 2048
BATCH_BYTES = 2**23


class TableBuilder:
    """Holds only one batch as Python objects."""

    def __init__(self, schema: pyarrow.Schema) -> None:
        self._schema = schema
        self._batches: list[pyarrow.RecordBatch] = []
        self._rows: list[tuple[Any, ...]] = []
        self._bytes = 0

    def add(self, row: tuple[Any, ...], size: int) -> None:
        """`size` is about its bytes."""
        self._rows.append(row)
        self._bytes += size
        if len(self._rows) == BATCH_ROWS or self._bytes > BATCH_BYTES:
            self._flush()

    def finish(self) -> pyarrow.Table:
        """All that was added."""
        self._flush()
        return pyarrow.Table.from_batches(self._batches, self._schema)

    def _flush(self) -> None:
        if self._rows:
            columns = zip(zip(*self._rows, strict=True), self._schema.types, strict=True)
            arrays = [pyarrow.array(values, kind) for values, kind in columns]
            self._batches.append(pyarrow.record_batch(arrays, schema=self._schema))
        self._rows = []
        self._bytes = 0


def release_memory() -> None:
    """Arrow's allocator would keep that of the tables which are gone."""
    pyarrow.default_memory_pool().release_unused()


def write_table(table: pyarrow.Table, file: Path) -> None:
    """As an Arrow stream, in which each batch may have dictionaries of its own."""
    with file.open("xb") as sink, pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def map_table(file: Path) -> pyarrow.Table:
    """Nothing is copied. The table stays readable if the file is deleted."""
    with pyarrow.memory_map(str(file)) as source:
        return pyarrow.ipc.open_stream(source).read_all()
