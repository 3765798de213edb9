"""Reads plain text: one input a line."""

from collections.abc import Iterator

from flash.common.text import DAMAGE, NOT_TEXT
from flash.data.location import Record, SourceLocation
from flash.data.readers.data_file import DataFile


def read_txt(file: DataFile) -> Iterator[Record]:
    with file.open_text() as text:
        for number, line in enumerate(file.lines(text), 1):
            where = SourceLocation(file.name, number)
            if line.isspace():
                file.skip(where, "blank line")
            elif DAMAGE in line:
                yield Record(where, {}, NOT_TEXT)
            else:
                yield Record(where, {"input": line.removeprefix("\ufeff").removesuffix("\n")})
