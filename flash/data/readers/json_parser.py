"""Parses JSON one value at a time, and reports what `json.loads` would let through."""

import json
import math
import re
from typing import IO, Any

from flash.common.text import DAMAGE, NOT_TEXT
from flash.core.wording import HALF_A_PAIR
from flash.data.location import LocatedError
from flash.data.readers.data_file import DataFile
from flash.data.readers.limits import LONGEST_ROW, ROW_TOO_LONG
from flash.data.readers.values import repeated

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_CHUNK = 2**16
# A number, an escape or a word like `false` that the buffer's end cuts short fails within this many characters of it.
_MARGIN = 16


class JsonParser:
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


def syntax_fault(message: str, column: int) -> str:
    return f"not valid JSON: {message.removesuffix(' at')} (column {column})"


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
        while not (found := NOT_SPACE.search(self._buffer, self._at)):
            self._move(len(self._buffer))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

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
        return self._file.error(syntax_fault(message, self._at - self._line_start + 1), self.line)

    def _move(self, to: int) -> None:
        if (last := self._buffer.rfind("\n", self._at, to)) >= 0:
            self.line += self._buffer.count("\n", self._at, to)
            self._line_start = last + 1
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > LONGEST_ROW:
            raise self._file.error(ROW_TOO_LONG, self.line)
        # Doubling keeps a long value from being parsed over and over.
        if more := self._text.read(max(_CHUNK, min(held, LONGEST_ROW - held))):
            self._buffer = self._buffer[self._at :] + more
            self._line_start = self._line_start - self._at
            self._at = 0
        return bool(more)
