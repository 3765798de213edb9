"""Reads Parquet, a batch at a time."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from flash.core.errors import first_line
from flash.data.location import LocatedError, Record, SourceLocation
from flash.data.readers.data_file import DataFile
from flash.data.readers.json_parser import JsonParser
from flash.data.readers.values import BadValueError, json_scalar, repeated

_Convert = Callable[[Any], Any]


def read_parquet(file: DataFile) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    from flash.data.readers.parquet_sizes import rows_that_fit

    number = 0
    try:
        # Without a buffer size, a whole row group is read at once, and that may be the whole file.
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as table:
            names = [name.strip() for name in table.schema_arrow.names]
            if (twice := repeated(names)) is not None:
                raise file.error(f"two columns are named `{twice}`")
            converters = dict(zip(names, map(_converter, table.schema_arrow.types), strict=True))
            has_files = any(c.physical_type == "BYTE_ARRAY" and c.logical_type.type == "NONE" for c in table.schema)
            batch_rows = min(16 if has_files else 512, rows_that_fit(file, table.metadata))
            for batch in table.iter_batches(batch_size=batch_rows, use_threads=False):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    number += 1
                    yield _record(SourceLocation(file.name, number, "row"), converters, values)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        where = SourceLocation(file.name, number + 1 if number else None, "row")
        raise LocatedError(where, f"not a readable Parquet file ({first_line(error)})") from None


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
    from pyarrow import types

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
        import numpy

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
