"""Finds the image files that a data file names, so that they can be packed with it."""

import codecs
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from flash.core.errors import InputError
from flash.core.images import ImageData
from flash.data.formats.columns import ColumnFinder
from flash.data.formats.conversations import conversation
from flash.data.formats.images import SUFFIXES, UNREAD, listed, path_of, source_of
from flash.data.readers import read_records
from flash.data.readers.data_file import DataFile, format_of
from flash.spec.schema import EnvironmentSpec

_SUFFIX = re.compile(rf"\.(?i:{SUFFIXES})".encode())
_NOT_SEARCHABLE = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x1f\x8b")
_PLAIN_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")


def named_images(spec: EnvironmentSpec, file: Path) -> list[str]:
    """What cannot be read is passed over here, and reported when the rows are loaded."""
    paths: dict[str | None, None] = {}

    def note(given: Any) -> ImageData:
        paths[path_of(source_of(given))] = None
        return UNREAD

    finder = ColumnFinder(spec.input, spec.output, lenient=bool(spec.id))
    with suppress(InputError, OSError):
        records = read_records(file, columns=finder.likely_names, encoding=spec.encoding)
        for _, fields, _ in records if _may_name_any(file) else ():
            with suppress(InputError):
                nested = finder.with_nested(fields)
                conversation(nested, finder.find(nested), note)
            for cell in fields.values() if spec.id else ():  # An environment's code may show any column.
                with suppress(InputError):
                    for one in listed(cell):
                        note(one)
    return [path for path in paths if path]


def _may_name_any(file: Path) -> bool:
    """A quick look, which spares most files of text from being parsed once more."""
    if format_of(file) == ".parquet":
        return _may_hold_paths(file)
    if file.suffix.lower() not in _PLAIN_TEXT:
        return True
    with file.open("rb") as content:
        end = content.read(256)
        if end.startswith(_NOT_SEARCHABLE) or 0 in end or _SUFFIX.search(end):  # NULs are UTF-16's or UTF-32's.
            return True
        while block := content.read(2**20):
            if _SUFFIX.search(end + block):
                return True
            end = block[-8:]
    return False


def _may_hold_paths(file: Path) -> bool:
    import pyarrow
    import pyarrow.parquet

    from flash.data.readers.parquet_sizes import rows_that_fit

    with (
        suppress(pyarrow.ArrowException),
        pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table,
    ):
        texts = [column.path for column in table.schema if column.logical_type.type in ("STRING", "JSON")]
        rows = min(512, rows_that_fit(DataFile(file, file.name, lambda *_: None, frozenset()), table.metadata))
        for batch in table.iter_batches(batch_size=rows, columns=texts, use_threads=False):
            buffers = (buffer for column in batch.columns for buffer in _buffers(column) if buffer)
            if any(_SUFFIX.search(buffer) for buffer in buffers):
                return True
    return False


def _buffers(column: Any) -> list[Any]:
    return getattr(column, "dictionary", column).buffers()
