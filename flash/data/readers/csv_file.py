"""Reads CSV and TSV, whose dialect it detects, and plain text."""

import csv
import io
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from flash.common.text import DAMAGE, NOT_TEXT
from flash.data.location import Record, SourceLocation
from flash.data.readers.data_file import MAX_CELL_CHARS, DataFile, format_of
from flash.data.readers.table import TableRow, count_filled, find_header, table_records, take_sample

_SAMPLE = 2**18
_NO_DELIMITER = "\udfff"  # No decoded text holds it.
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n', re.IGNORECASE)
_BARE_QUOTE = re.compile(r'(?:^|\t)[^"\t][^"\t]*"')


def read_txt(file: DataFile) -> Iterator[Record]:
    """One input a line."""
    with file.open_text() as text:
        for number, line in enumerate(file.lines(text), 1):
            where = SourceLocation(file.name, number)
            if line.isspace():
                file.skip(where, "blank line")
            elif DAMAGE in line:
                yield Record(where, {}, NOT_TEXT)
            else:
                yield Record(where, {"input": line.removeprefix("\ufeff").removesuffix("\n")})


class _Guess(NamedTuple):
    """How the start of the file reads with one delimiter."""

    score: tuple[int, ...]
    delimiter: str
    header: list[str]


def read_csv(file: DataFile) -> Iterator[Record]:
    """A table, with the delimiter and the quoting that fit its start best."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    usual = "\t" if format_of(file.path) == ".tsv" else ","
    with file.open_text() as text:
        sample = text.read(_SAMPLE)
        if stated := _SEP_LINE.match(sample):
            sample = sample[stated.end() :]
        guesses = [_guess(file, sample, delimiter) for delimiter in (stated[1] if stated else usual + ",;\t|")]
        _, delimiter, header = max(guesses, key=lambda guess: guess.score)

        dialect: dict[str, Any] = {"delimiter": delimiter}
        if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
            dialect["skipinitialspace"] = True
        if delimiter == "\t" and not _tabs_are_quoted(file, text, len(header)):
            dialect["quoting"] = csv.QUOTE_NONE
        elif len(header) == 1 and not stated and delimiter != "\t":
            # Excel leaves commas unquoted where the delimiter is a semicolon, and one column does not show which it is.
            dialect["delimiter"] = _NO_DELIMITER
            if not guesses[0].score[-1]:
                file.note(SourceLocation(file.name), "the header names one column, so each line is read as one value")
        text.seek(0)
        if stated:
            text.readline()
        yield from table_records(file, _rows(file, text, dialect, 2 if stated else 1), "line")


def _rows(file: DataFile, text: IO[str], dialect: dict[str, Any], first_line: int) -> Iterator[TableRow]:
    reader = csv.reader(file.lines(text, first_line), strict=True, **dialect)
    line = first_line
    while True:
        try:
            for cells in reader:
                yield line, cells, None
                line = first_line + reader.line_num
            return
        except csv.Error as error:
            cause = 'a quote is not closed properly; inside a quoted text, write " as ""'
            if "field limit" in str(error):
                cause = f"a cell is over the limit of {MAX_CELL_CHARS:,} characters, or {cause}"
            # Past the end of its own line, there is no telling where the next row starts.
            if first_line + reader.line_num > line + 1 or "expected after" not in str(error):
                raise file.error(cause, line) from None
            yield line, ['"'], cause
            line += 1


def _guess(file: DataFile, text: str, delimiter: str) -> _Guess:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    sample = take_sample((0, cells, None) for cells in reader)
    at = find_header(file, sample)
    if at is None:
        return _Guess((1,), delimiter, [])  # Nothing but delimiters.
    header = sample[at][1]
    fits = [len(cells) == len(header) for _, cells, _ in sample[at + 1 :] if count_filled(cells)]
    is_table = len(header) > 1
    score = (file.count_hinted(header), is_table, 2 * sum(fits) >= len(fits), -at, count_filled(header), all(fits))
    return _Guess(score, delimiter, header)


def _tabs_are_quoted(file: DataFile, text: IO[str], width: int) -> bool:
    """Spreadsheets quote TSV as they do CSV; most scripts do not, and their quotes are text. The first sign decides."""
    held: list[str] = []  # The lines of the row in hand.

    def lines() -> Iterator[str]:
        for line in file.lines(text):
            held.append(line)
            yield line

    text.seek(0)
    reader = csv.reader(lines(), delimiter="\t", strict=True)
    doubtful = None
    try:
        for cells in reader:
            if len(cells) >= width and '"' in held[0]:
                splits_evenly = all(line.count("\t") == width - 1 for line in held if line != "\n")
                if len(held) > 1 and splits_evenly and width > 1:
                    doubtful = doubtful or reader.line_num - len(held) + 1
                elif len(held) > 1 or any("\t" in cell for cell in cells):
                    return True
                elif _BARE_QUOTE.search(held[0]):
                    break
                elif any('"' in cell for cell in cells):
                    return True
            held.clear()
        else:
            if doubtful:
                cause = "a quote opens here and closes on a later line: this may be one row or several"
                raise file.error(f"{cause}; save the file as CSV or JSONL", doubtful)
            return True
    except csv.Error:
        pass
    where = SourceLocation(file.name, reader.line_num - len(held) + 1)
    file.note(where, "this quote does not enclose a value, so every quote in the file is read as text")
    return False
