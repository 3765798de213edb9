"""Reads JSON lines, a list, `{"data": [...]}` or one object after another. The content tells which, not the suffix."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import IO, Any

from flash.common.text import DAMAGE, NOT_TEXT
from flash.core.wording import counted
from flash.data.location import LocatedError, Record, SourceLocation
from flash.data.readers.data_file import DataFile, format_of
from flash.data.readers.json_parser import NOT_SPACE, JsonCursor, JsonParser, syntax_fault
from flash.data.readers.values import as_record

_SAMPLE = 2**20
_SPACE = " \t\n\ufeff"


def read_json(file: DataFile) -> Iterator[Record]:
    with file.open_text() as text:
        yield from _by_layout(file, text)


def _by_layout(file: DataFile, text: IO[str]) -> Iterator[Record]:
    sample = text.read(_SAMPLE).strip(_SPACE)
    first_line = sample.partition("\n")[0]
    has_lines = first_line != sample
    try:
        first, end, _ = JsonParser().parse(sample, 0)
    except json.JSONDecodeError:
        first = None  # It is broken, or longer than the sample.
        end = 0
    is_followed = 0 < end < len(sample)

    if has_lines and 0 < end <= len(first_line):
        return _lines(file, text)
    if sample.startswith("["):
        return _bare_list(file, JsonCursor(file, text), has_lines)
    if is_followed:
        return _values(file, JsonCursor(file, text), has_lines)
    cursor = JsonCursor(file, text)
    if (others := _find_data(cursor)) is not None:
        return _wrapped_list(file, cursor, has_lines, others)
    is_named_json = format_of(file.path) == ".json"
    if is_named_json and _holds_tables(file, first):
        raise file.error(f'expected a list of rows or {{"data": [...]}}, not an object of {_listed(list(first))}')
    # A broken start spoils one row of JSON lines, but the whole of a document.
    is_document = first_line.rstrip().endswith(("{", "[", ",")) or (is_named_json and "}\n{" not in sample)
    spans_lines = has_lines if end else is_document
    return _values(file, JsonCursor(file, text), has_lines) if spans_lines else _lines(file, text)


def _lines(file: DataFile, text: IO[str]) -> Iterator[Record]:
    text.seek(0)
    parse = JsonParser().parse
    name = file.name
    for number, line in enumerate(file.lines(text), 1):
        where = SourceLocation(name, number)
        if line.isspace():
            file.skip(where, "blank line")
            continue
        # Joining files leaves byte-order marks at the start of a line, and two objects on one.
        at = 0 if line[0] == "{" else len(line) - len(line.lstrip(_SPACE))
        try:
            while at < len(line):
                value, end, fault = parse(line, at)
                at = after.start() if (after := NOT_SPACE.search(line, end)) else len(line)
                if at < len(line) and line[end - 1] + line[at] != "}{":
                    raise json.JSONDecodeError("Extra data", line, at)
                yield Record(where, {}, fault) if fault else as_record(where, value)
        except json.JSONDecodeError as error:
            yield Record(where, {}, _line_fault(line, error))


def _line_fault(line: str, error: json.JSONDecodeError) -> str:
    if DAMAGE in line:
        return NOT_TEXT
    message = error.msg
    if line.startswith(("#", "//"), error.pos):
        message = "It allows no comments"
    elif line[: error.pos].rstrip().endswith(",") and line.startswith(("}", "]"), error.pos):
        message = "It allows no comma before a closing bracket"
    return syntax_fault(message, error.pos + 1)


def _values(file: DataFile, cursor: JsonCursor, has_lines: bool) -> Iterator[Record]:
    for number in count(1):
        if not cursor.peek():
            return
        yield _record(file, cursor, None if has_lines else number)


def _list(file: DataFile, cursor: JsonCursor, has_lines: bool) -> Iterator[Record]:
    cursor.expect("[")
    for number in count(1):
        if cursor.peek() == "]":
            break
        yield _record(file, cursor, None if has_lines else number)
        if not cursor.take(",") and cursor.peek() != "]":
            raise cursor.error("Expecting ',' or ']'")
    cursor.expect("]")


def _record(file: DataFile, cursor: JsonCursor, row: int | None) -> Record:
    where = SourceLocation(file.name, cursor.line) if row is None else SourceLocation(file.name, row, "row")
    value, fault = cursor.value()
    return Record(where, {}, fault) if fault else as_record(where, value)


def _find_data(cursor: JsonCursor) -> list[Any] | None:
    """If the text starts like `{..., "data": [`, moves to that list and returns the keys before it."""
    others: list[Any] = []
    with suppress(LocatedError):
        while cursor.take("," if others else "{"):
            key, _ = cursor.value()
            cursor.expect(":")
            if key == "data" and cursor.peek() == "[":
                return others
            others.append(key)
            cursor.value()
    return None


def _bare_list(file: DataFile, cursor: JsonCursor, has_lines: bool) -> Iterator[Record]:
    yield from _list(file, cursor, has_lines)
    _expect_end(cursor)


def _wrapped_list(file: DataFile, cursor: JsonCursor, has_lines: bool, others: list[Any]) -> Iterator[Record]:
    yield from _list(file, cursor, has_lines)
    while cursor.take(","):
        others.append(cursor.value()[0])
        cursor.expect(":")
        cursor.value()
    if "data" in others:
        raise file.error("two keys are named `data`", cursor.line)
    cursor.expect("}")
    _expect_end(cursor)
    if others:
        file.note(SourceLocation(file.name), f"skipped {counted(len(others), 'key')} beside `data`: {_listed(others)}")


def _expect_end(cursor: JsonCursor) -> None:
    if cursor.peek():
        raise cursor.error("Extra data after the list of rows")


def _holds_tables(file: DataFile, value: Any) -> bool:
    """Whether a lone object holds splits or whole columns, as pandas writes them, and so is not one row."""
    if not (value and isinstance(value, dict) and all(isinstance(item, list | dict) for item in value.values())):
        return False
    conversations = [
        key for key, item in value.items() if item and isinstance(item, list) and isinstance(item[0], dict)
    ]
    return not file.count_hinted(conversations)


def _listed(keys: list[Any]) -> str:
    return ", ".join(f"`{key}`" for key in keys[:5]) + (", ..." if len(keys) > 5 else "")
