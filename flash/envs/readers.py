"""Reads a data file into records, each with the file and line that it came from."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.core.text import read_text


class Record(NamedTuple):
    where: str
    fields: dict[str, Any]

    @property
    def file(self) -> str:
        return self.where.rsplit(" ", 2)[0]


def read_records(path: Path) -> list[Record]:
    """Blank lines are not rows. Anything else that cannot be read is an error that names its line."""
    readers = {".jsonl": _jsonl, ".ndjson": _jsonl, ".json": _json, ".csv": _csv, ".tsv": _csv}
    reader = readers.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path.name}: Flash reads .jsonl, .json, .csv and .tsv files; save it as one of those")
    records = list(reader(read_text(path, path.name), path.name))
    if not records:
        raise InputError(f"{path.name}: the file has no rows")
    return records


def as_record(where: str, value: Any) -> Record:
    if isinstance(value, str):
        value = {"input": value}
    if not isinstance(value, dict):
        raise InputError(f"{where}: a row must be an object or a string, not {type(value).__name__}")
    try:
        json.dumps(value, ensure_ascii=False, skipkeys=True, default=str).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the text holds half of a surrogate pair, as a cut-off emoji does") from None
    return Record(where, value)


def _jsonl(text: str, name: str) -> Iterator[Record]:
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield as_record(f"{name} line {number}", _parse_json(line, name, number))


def _json(text: str, name: str) -> Iterator[Record]:
    rows = _parse_json(text, name, 1)
    rows = rows.get("data") if isinstance(rows, dict) else rows
    if not isinstance(rows, list):
        raise InputError(f'{name}: expected a list of rows, or {{"data": [...]}}')
    for number, row in enumerate(rows, 1):
        yield as_record(f"{name} row {number}", row)


def _parse_json(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{name} line {line}: not valid JSON: {error.msg} (column {error.colno})") from None


def _csv(text: str, name: str) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    heading = text.lstrip().partition("\n")[0]
    delimiter = "\t" if name.lower().endswith(".tsv") else max(",;\t", key=heading.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = f"{name} line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := next((column for column in header if column and header.count(column) > 1), None):
                    raise InputError(f"{where}: two columns are named `{twice}`")
            elif len(cells) > len(header) and any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{where}: {len(cells)} values under {len(header)} column names ({', '.join(header)}); "
                    f"the first line must name the columns, and a text that holds {delimiter!r} needs quotes"
                )
            else:
                yield Record(where, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{name} line {line}: a quote is not closed properly ({error})") from None
