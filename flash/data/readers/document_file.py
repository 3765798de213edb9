"""Reads a text or Markdown file as one document."""

import re
from collections.abc import Iterator
from pathlib import Path

from flash.common.text import DAMAGE, NOT_TEXT, detect_encoding
from flash.data.location import Record, SourceLocation
from flash.data.readers.data_file import DOCUMENT_FORMATS, DataFile, format_of, open_unzipped

TEXT_FIELD = "text"
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)\.(md|txt)", re.IGNORECASE)


def is_document(path: str | Path) -> bool:
    """Whether its suffix is that of plain text or Markdown."""
    return format_of(Path(path)) in DOCUMENT_FORMATS


def is_about_the_data(name: str) -> bool:
    """Whether it names a README or a licence."""
    return bool(_ABOUT_THE_DATA.fullmatch(name))


def read_document(file: DataFile) -> Iterator[Record]:
    """One record, with all of the file in `TEXT_FIELD`."""
    # A folder's files come from many editors. The code page that is named for some must not garble those in Unicode.
    if file.encoding and not file.encoding.lower().startswith("utf"):
        with open_unzipped(file.path) as stream:
            detected = detect_encoding(stream) or ""
        if detected.startswith("utf"):
            file.encoding = detected
    with file.open_text() as stream:
        text = stream.read()
    if DAMAGE in text:
        line = text.count("\n", 0, text.index(DAMAGE)) + 1
        yield Record(SourceLocation(file.name, line), {}, NOT_TEXT)
    else:
        yield Record(SourceLocation(file.name), {TEXT_FIELD: text})
