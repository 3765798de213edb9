"""Reads Parquet a batch at a time. It measures the file first, whose own sizes count a repeated value only once."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from pyarrow import types

from flash.core.errors import first_line
from flash.data.location import LocatedError, Record, SourceLocation
from flash.data.readers.data_file import MAX_ROW_CHARS, ROW_TOO_LONG, SHORT_VALUE_DISCOUNT, DataFile, RepeatCounter
from flash.data.readers.json_file import JsonParser
from flash.data.readers.values import BadValueError, json_scalar, repeated

_BATCH_BYTES = 2**23
# A batch may be this many times larger where it meets the longest values.
_SLACK = 8
# Measuring a larger column chunk, as one of images is, would take several times its memory.
_LARGEST_MEASURED = 2**25
_MEASURED_ROWS = 2**16
# At a time, where Arrow writes out every repeat.
_WRITTEN_OUT_ROWS = 8

_Convert = Callable[[Any], Any]
# Without a buffer size, a whole row group is read at once, and that may be the whole file.
_open = partial(pyarrow.parquet.ParquetFile, buffer_size=2**20, pre_buffer=False)


def read_parquet(file: DataFile) -> Iterator[Record]:
    """Its rows, with their values as JSON can hold them."""
    number = 0
    try:
        with _open(file.path) as table:
            names = [name.strip() for name in table.schema_arrow.names]
            twice = repeated(names)
            if twice is not None:
                raise file.error(f"two columns are named `{twice}`")
            converters = dict(zip(names, map(_converter, table.schema_arrow.types), strict=True))
            has_files = any(c.physical_type == "BYTE_ARRAY" and c.logical_type.type == "NONE" for c in table.schema)
            batch_rows = min(16 if has_files else 512, _rows_that_fit(file, table.metadata))
            for batch in table.iter_batches(batch_size=batch_rows, use_threads=False):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    yield _record(SourceLocation(file.name, number, "row"), converters, values)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        where = SourceLocation(file.name, number + 1 if number else None, "row")
        raise LocatedError(where, f"not a readable Parquet file ({first_line(error)})") from None


def may_contain(file: DataFile, pattern: re.Pattern[bytes]) -> bool:
    """Whether the text columns' raw buffers hold a match, which is far quicker to learn than reading the rows."""
    with suppress(pyarrow.ArrowException), _open(file.path) as table:
        texts = [column.path for column in table.schema if column.logical_type.type in ("STRING", "JSON")]
        batch_rows = min(512, _rows_that_fit(file, table.metadata))
        for batch in table.iter_batches(batch_size=batch_rows, columns=texts, use_threads=False):
            for column in batch.columns:
                if any(buffer and pattern.search(buffer) for buffer in getattr(column, "dictionary", column).buffers()):
                    return True
    return False


def _record(where: SourceLocation, converters: dict[str, _Convert], values: tuple[Any, ...]) -> Record:
    fields = {}
    for (name, convert), value in zip(converters.items(), values, strict=True):
        try:
            fields[name] = None if value is None else convert(value)
        except BadValueError as error:
            return Record(where, {}, f"`{name}` {error}")
    return Record(where, fields)


def _converter(kind: Any) -> _Convert:
    """What makes JSON of a value of this Arrow type, unless it is null."""
    if types.is_struct(kind):
        parts = {part.name: _converter(part.type) for part in kind}
        if parts.keys() == {"bytes", "path"}:
            return lambda value: json_scalar(value["bytes"] or value["path"])  # An image, as the Hub stores it.
        # A struct has every key that any row had; the null ones were not in the row as it was written.
        return lambda value: {key: parts[key](item) for key, item in value.items() if item is not None}
    if types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda pairs: {str(json_scalar(key)): None if item is None else convert(item) for key, item in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        convert = _converter(kind.value_type)
        return lambda items: [None if item is None else convert(item) for item in items]
    if types.is_float32(kind):
        return lambda value: json_scalar(float(str(numpy.float32(value))))  # 0.1, not 0.10000000149011612
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parse_json
    return json_scalar


def _parse_json(text: str) -> Any:
    try:
        value, _, fault = JsonParser().parse(text.lstrip(), 0)
    except json.JSONDecodeError as error:
        fault = error.msg
    if fault:
        raise BadValueError(f"holds JSON that cannot be read: {fault}")
    return value


def _rows_that_fit(file: DataFile, metadata: Any) -> int:
    """The batch size, by the longest value and the row group with the longest rows. Refuses a file over a limit."""
    groups = {number: metadata.row_group(number) for number in range(metadata.num_row_groups)}
    groups = {number: group for number, group in groups.items() if group.num_rows}
    longest = max((_mean_row(file, group, group.total_byte_size) for group in groups.values()), default=1)
    repeats = RepeatCounter(file)
    repeats.require_room(sum(group.total_byte_size for group in groups.values()) / SHORT_VALUE_DISCOUNT)
    with (
        _open(file.path, metadata=metadata) as plain,
        _open(file.path, metadata=metadata, read_dictionary=range(metadata.num_columns)) as indexed,
    ):
        for number, group in groups.items():
            size = 0
            for column in range(group.num_columns):
                for lengths in _value_lengths(plain, indexed, number, column):
                    repeats.add(lengths)
                    size += int(lengths.sum())
                    longest = max(longest, _mean_row(file, group, size), lengths.max(initial=0) / _SLACK)
    return max(1, int(_BATCH_BYTES / max(longest, 1)))


def _mean_row(file: DataFile, group: Any, size: int) -> float:
    if size > MAX_ROW_CHARS * group.num_rows:
        raise file.error(ROW_TOO_LONG)
    return size / group.num_rows


def _value_lengths(plain: Any, indexed: Any, number: int, column: int) -> Iterator[numpy.ndarray]:
    """The lengths of those values in a row group's column that may be stored as a reference to another."""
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
    return _leaf(values.values) if types.is_nested(values.type) else values


def _lengths(values: Any) -> numpy.ndarray:
    if isinstance(values, pyarrow.DictionaryArray):
        return _lengths(values.dictionary)[values.indices.drop_null().to_numpy()]
    if types.is_decimal(values.type):
        return numpy.zeros(0, int)
    return pyarrow.compute.binary_length(values.cast(pyarrow.large_binary()).drop_null()).to_numpy()
