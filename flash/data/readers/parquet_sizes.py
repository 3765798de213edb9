"""Measures a Parquet file before it is read. Its own sizes count a value once, however many rows repeat it."""

from collections.abc import Iterator
from typing import Any

import numpy
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from flash.data.readers.data_file import DataFile
from flash.data.readers.limits import LONGEST_ROW, ROW_TOO_LONG, SHORT_VALUE_DISCOUNT
from flash.data.readers.repetition import Repetition

_BATCH_BYTES = 2**23
# A batch may be this many times larger where it meets the longest values.
_SLACK = 8
# Measuring a larger column chunk, as one of images is, would take several times its memory.
_LARGEST_MEASURED = 2**25
_MEASURED_ROWS = 2**16
# At a time, where Arrow writes out every repeat.
_WRITTEN_OUT_ROWS = 8


def rows_that_fit(file: DataFile, metadata: Any) -> int:
    """In a batch, by the longest value and the row group with the longest rows. A file over a limit is refused."""
    groups = {number: metadata.row_group(number) for number in range(metadata.num_row_groups)}
    groups = {number: group for number, group in groups.items() if group.num_rows}
    longest = max((_mean_row(file, group, group.total_byte_size) for group in groups.values()), default=1)
    repetition = Repetition(file)
    repetition.require_room(sum(group.total_byte_size for group in groups.values()) / SHORT_VALUE_DISCOUNT)
    options = {"metadata": metadata, "buffer_size": 2**20, "pre_buffer": False}
    with (
        pyarrow.parquet.ParquetFile(file.path, **options) as plain,
        pyarrow.parquet.ParquetFile(file.path, read_dictionary=range(metadata.num_columns), **options) as indexed,
    ):
        for number, group in groups.items():
            size = 0
            for column in range(group.num_columns):
                for lengths in _value_lengths(plain, indexed, number, column):
                    repetition.add(lengths)
                    size += int(lengths.sum())
                    longest = max(longest, _mean_row(file, group, size), lengths.max(initial=0) / _SLACK)
    return max(1, int(_BATCH_BYTES / max(longest, 1)))


def _mean_row(file: DataFile, group: Any, size: int) -> float:
    if size > LONGEST_ROW * group.num_rows:
        raise file.error(ROW_TOO_LONG)
    return size / group.num_rows


def _value_lengths(plain: Any, indexed: Any, number: int, column: int) -> Iterator[numpy.ndarray]:
    """Of those in one column of a row group that may be stored as a reference to another."""
    group = plain.metadata.row_group(number)
    chunk = group.column(column)
    has_prefixes = "DELTA_BYTE_ARRAY" in chunk.encodings
    has_dictionary = any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings)
    if chunk.physical_type != "BYTE_ARRAY" or not (has_prefixes or has_dictionary):
        return
    if chunk.total_compressed_size > _LARGEST_MEASURED:
        return
    table = indexed
    rows = min(_MEASURED_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(chunk.total_uncompressed_size, 1))
    if has_prefixes or plain.schema.column(column).logical_type.type == "JSON":
        table = plain
        rows = _WRITTEN_OUT_ROWS
    entries = None
    for batch in table.reader.iter_batches(rows, [number], [column], use_threads=False):
        values = _leaf(batch.column(0))
        yield _lengths(values)
        if table is indexed and isinstance(values, pyarrow.DictionaryArray):
            entries = entries or len(values.dictionary)
            if len(values.dictionary) > entries:
                return  # The writer has given up its dictionary, and Arrow would gather all that follows in it.


def _leaf(values: Any) -> Any:
    if isinstance(values, pyarrow.ExtensionArray):
        return _leaf(values.storage)
    if isinstance(values, pyarrow.StructArray):
        return _leaf(values.field(0))
    return _leaf(values.values) if pyarrow.types.is_nested(values.type) else values


def _lengths(values: Any) -> numpy.ndarray:
    if isinstance(values, pyarrow.DictionaryArray):
        return _lengths(values.dictionary)[values.indices.drop_null().to_numpy()]
    if pyarrow.types.is_decimal(values.type):
        return numpy.zeros(0, int)
    return pyarrow.compute.binary_length(values.cast(pyarrow.large_binary()).drop_null()).to_numpy()
