"""Reads JSON and BSON."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import IO, Any

from flash.common.text import DAMAGE, NOT_TEXT
from flash.core.wording import HALF_A_PAIR, counted
from flash.data.location import LocatedError, Record, SourceLocation
from flash.data.readers.data_file import MAX_ROW_CHARS, ROW_TOO_LONG, DataFile, format_of, open_unzipped
from flash.data.readers.values import BadValueError, as_record, json_scalar, repeated

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_CHUNK = 2**16
# A number, an escape or a word like `false` that the buffer's end cuts short fails within this many characters of it.
_MARGIN = 16

_SAMPLE = 2**20
_SPACE = " \t\n\ufeff"


class JsonParser:
    """Parses one JSON value at a time, and reports what `json.loads` would let through."""

    def __init__(self) -> None:
        self._fault: str | None = None
        self._decode = json.JSONDecoder(
            object_pairs_hook=self._object, parse_float=self._float, parse_constant=self._float
        ).raw_decode

    def parse(self, text: str, start: int) -> tuple[Any, int, str | None]:
        """The value at `start`, where it ends, and why it cannot be used. Bad syntax raises JSONDecodeError."""
        self._fault = None
        try:
            value, end = self._decode(text, start)
            if _SURROGATE.search(text, start, end):
                try:
                    json.dumps(value, ensure_ascii=False).encode()
                except UnicodeEncodeError:
                    self._fault = HALF_A_PAIR
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError):
            raise json.JSONDecodeError("Nested too deeply, or a number is too long", text, start) from None
        return value, end, self._fault

    # These two do not raise, so that the value's end is found and the next one can be read.
    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):
            self._fault = f"two keys are named `{repeated([key for key, _ in pairs])}`"
        return value

    def _float(self, written: str) -> float:
        value = float(written)
        if not math.isfinite(value):
            self._fault = f"{written} is not a number that JSON can hold; write null or a text"
        return value


# Not ijson: it names no line, limits no value's size, ends the file at one NaN, and passes repeated keys in silence.
class JsonCursor:
    """Walks through a JSON text of any size from its start, holding little more than one value."""

    def __init__(self, file: DataFile, text: IO[str]) -> None:
        text.seek(0)
        self._file = file
        self._text = text
        self._parse = JsonParser().parse
        self._buffer = ""
        self._at = 0
        self._line_start = 0  # Negative once the line's start has left the buffer.
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space; empty at the end."""
        while True:
            if found := _NOT_SPACE.search(self._buffer, self._at):
                self._move(found.start())
                return found[0]
            self._move(len(self._buffer))
            if not self._read_more():
                return ""

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def expect(self, character: str) -> None:
        if not self.take(character):
            raise self.error(f"Expecting '{character}'")

    def value(self) -> tuple[Any, str | None]:
        """The next value, and why it cannot be used."""
        self.peek()
        while True:
            try:
                value, end, fault = self._parse(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _MARGIN
                if not (is_cut and self._read_more()):
                    self._move(error.pos)
                    raise self.error(error.msg) from None
            else:
                if end <= len(self._buffer) - _MARGIN or not self._read_more():
                    self._move(end)
                    return value, fault

    def error(self, message: str) -> LocatedError:
        if self._buffer.startswith(DAMAGE, self._at):
            return self._file.error(NOT_TEXT, self.line)
        if self._at == len(self._buffer):
            message = "The file ends too early"
        return self._file.error(_syntax_fault(message, self._at - self._line_start + 1), self.line)

    def _move(self, to: int) -> None:
        last = self._buffer.rfind("\n", self._at, to)
        if last >= 0:
            self.line += self._buffer.count("\n", self._at, to)
            self._line_start = last + 1
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_CHARS:
            raise self._file.error(ROW_TOO_LONG, self.line)
        # Doubling keeps a long value from being parsed over and over.
        if more := self._text.read(max(_CHUNK, min(held, MAX_ROW_CHARS - held))):
            self._buffer = self._buffer[self._at :] + more
            self._line_start -= self._at
            self._at = 0
        return bool(more)


def read_json(file: DataFile) -> Iterator[Record]:
    """JSON lines, a list, `{"data": [...]}` or one object after another. The content tells which, not the suffix."""
    with file.open_text() as text:
        yield from _by_layout(file, text)


def read_bson(file: DataFile) -> Iterator[Record]:
    """BSON documents, as mongodump writes them."""
    try:
        from bson import Code, Decimal128, Int64, InvalidBSON, ObjectId, decode_file_iter
    except ImportError:
        raise file.error("reading .bson needs pymongo: run `pip install pymongo`, or export the data as JSON") from None
    own_types = {ObjectId: str, Code: str, Int64: int, Decimal128: Decimal128.to_decimal}

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return json_scalar(own_types[type(value)](value) if type(value) in own_types else value)

    number = 0
    with open_unzipped(file.path) as stream:
        try:
            for number, document in enumerate(decode_file_iter(stream), 1):
                where = SourceLocation(file.name, number, "row")
                try:
                    yield as_record(where, plain(document))
                except BadValueError as error:
                    yield Record(where, {}, f"a field {error}")
        except (InvalidBSON, ValueError) as error:
            raise LocatedError(SourceLocation(file.name, number + 1, "row"), f"not valid BSON ({error})") from None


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
        return _list(file, JsonCursor(file, text), has_lines)
    if is_followed:
        return _values(file, JsonCursor(file, text), has_lines)
    cursor = JsonCursor(file, text)
    others = _find_data(cursor)
    if others is not None:
        return _list(file, cursor, has_lines, others)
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
    for number, line in enumerate(file.lines(text), 1):
        where = SourceLocation(file.name, number)
        if line.isspace():
            file.skip(where, "blank line")
            continue
        # Joining files leaves byte-order marks at the start of a line, and two objects on one.
        at = 0 if line[0] == "{" else len(line) - len(line.lstrip(_SPACE))
        try:
            while at < len(line):
                value, end, fault = parse(line, at)
                after = _NOT_SPACE.search(line, end)
                at = after.start() if after else len(line)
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
    return _syntax_fault(message, error.pos + 1)


def _values(file: DataFile, cursor: JsonCursor, has_lines: bool) -> Iterator[Record]:
    for number in count(1):
        if not cursor.peek():
            return
        yield _record(file, cursor, None if has_lines else number)


def _list(file: DataFile, cursor: JsonCursor, has_lines: bool, others: list[Any] | None = None) -> Iterator[Record]:
    """A list that is the whole text, or the `data` of an object in which the keys `others` came before it."""
    cursor.expect("[")
    for number in count(1):
        if cursor.peek() == "]":
            break
        yield _record(file, cursor, None if has_lines else number)
        if not cursor.take(",") and cursor.peek() != "]":
            raise cursor.error("Expecting ',' or ']'")
    cursor.expect("]")
    if others is not None:
        while cursor.take(","):
            others.append(cursor.value()[0])
            cursor.expect(":")
            cursor.value()
        if "data" in others:
            raise file.error("two keys are named `data`", cursor.line)
        cursor.expect("}")
    if cursor.peek():
        raise cursor.error("Extra data after the list of rows")
    if others:
        file.note(SourceLocation(file.name), f"skipped {counted(len(others), 'key')} beside `data`: {_listed(others)}")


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


def _syntax_fault(message: str, column: int) -> str:
    return f"not valid JSON: {message.removesuffix(' at')} (column {column})"
