"""Finds the header of a table of text cells, and makes records of the rows under it."""

import re
from collections.abc import Iterator
from itertools import chain

from flash.common.text import DAMAGE, NOT_TEXT
from flash.core.wording import counted
from flash.data.location import LocatedError, Record, SourceLocation
from flash.data.readers.data_file import DataFile
from flash.data.readers.values import repeated

TableRow = tuple[int, list[str], str | None]
"""Its line, its cells, and why it cannot be read."""

_SAMPLE_ROWS = 50
_MAX_TITLE_ROWS = 15
_TOTALS = re.compile(r"\s*(grand total|totals?|sum):?\t[-\s.,%$€£]*\d[-\d\s.,%$€£]*", re.IGNORECASE)


def table_records(file: DataFile, rows: Iterator[TableRow], unit: str) -> Iterator[Record]:
    """The rows under the header, without a closing row of totals."""
    records = _records(file, rows, unit)
    last = next(records, None)
    if last is None:
        return
    for record in records:
        yield last
        last = record
    if _TOTALS.fullmatch("\t".join(last.fields.values())):
        file.skip(last.where, "closing row of totals")
    else:
        yield last


def _records(file: DataFile, rows: Iterator[TableRow], unit: str) -> Iterator[Record]:
    sample = take_sample(rows)
    at = find_header(file, sample)
    if at is None:
        return
    names = _read_header(file, sample[: at + 1], unit)
    width = len(names)
    unnamed = [index for index, column in enumerate(names) if not column]
    firsts = [cells[0] for _, cells, _ in sample[at + 1 :] if count_filled(cells)]
    if unnamed[:1] == [0] and firsts and all(cell.isdecimal() for cell in firsts):  # As pandas writes its index.
        header = SourceLocation(file.name, sample[at][0], unit)
        file.note(header, "the first column has no name; it is taken for row numbers")
        del unnamed[0]

    for line, cells, fault in chain(sample[at + 1 :], rows):
        where = SourceLocation(file.name, line, unit)
        joined = "".join(cells)
        if fault or DAMAGE in joined:
            yield Record(where, {}, fault or NOT_TEXT)
        elif not joined or joined.isspace():
            file.skip(where, "blank row")
        elif misfit := _misfit(cells, names, unnamed, unit):
            yield Record(where, {}, misfit)
        # A file that was joined on brings its byte-order mark, which keeps the first cell's quotes from being read.
        elif names[-1] in cells[width - 1] and [cell.strip(' \t"\ufeff') for cell in cells[:width]] == names:
            file.skip(where, "repeated header row")
        else:
            fields = dict(zip(names, cells, strict=False))
            fields.pop("", None)
            yield Record(where, fields)


def take_sample(rows: Iterator[TableRow]) -> list[TableRow]:
    """Enough rows to find the header in, however many blank ones come first."""
    sample = []
    filled = 0
    for row in rows:
        sample.append(row)
        filled += bool(count_filled(row[1]))
        if filled == _SAMPLE_ROWS:
            break
    return sample


def count_filled(cells: list[str]) -> int:
    """How many of the cells are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def find_header(file: DataFile, sample: list[TableRow]) -> int | None:
    """Its index in the sample: the first row that is not a title, unless the hinted names say otherwise."""
    widths = [count_filled(cells) for _, cells, _ in sample]
    candidates = [index for index, width in enumerate(widths) if width][: _MAX_TITLE_ROWS + 1]
    if not candidates:
        return None
    by_width = _header_by_width(widths, candidates)
    hits = {index: file.count_hinted(sample[index][1]) for index in candidates}
    hinted = max(candidates, key=hits.__getitem__)
    if hits[hinted] <= hits[by_width] or (hits[by_width] and widths[by_width] >= widths[hinted]):
        return by_width
    # One usual name is not enough under a row that could be the header: `question` may be a label.
    stands_out = hits[hinted] > 1 or widths[hinted] != widths[by_width] or widths[hinted] == 1 or not widths[hinted - 1]
    return hinted if hinted < by_width or (stands_out and widths[hinted] >= min(2, widths[by_width])) else by_width


def _header_by_width(widths: list[int], candidates: list[int]) -> int:
    """A title is a lone cell above a table of several columns, or narrower than the table and set off from it."""
    for index in candidates:
        below = [width for width in widths[index + 1 :] if width]
        is_lone = widths[index] == 1
        is_set_off = bool(below) and not widths[index + 1] and widths[index] < below[0] == max(below)
        if not (is_lone or is_set_off):
            heads_a_table = bool(below) and 2 * sum(width > 1 for width in below) >= len(below)
            return index if heads_a_table or not below else candidates[0]
    return candidates[0]


def _read_header(file: DataFile, rows: list[TableRow], unit: str) -> list[str]:
    """The column names in the last of the rows, less the empty ones at its end."""
    *above, (line, cells, fault) = rows
    titles = [row for row in above if count_filled(row[1])]
    if titles:
        skipped = counted(len(titles), f"title {unit}")
        file.note(SourceLocation(file.name, titles[0][0], unit), f"skipped {skipped} above the header in {unit} {line}")
    for row in above:
        if not count_filled(row[1]):
            file.skip(SourceLocation(file.name, row[0], unit), "blank row")

    where = SourceLocation(file.name, line, unit)
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    if fault or DAMAGE in "".join(names):
        raise LocatedError(where, fault or NOT_TEXT)
    if twice := repeated([name for name in names if name]):
        raise LocatedError(where, f"two columns are named `{twice}`")
    return names


def _misfit(cells: list[str], names: list[str], unnamed: list[int], unit: str) -> str | None:
    if len(cells) == len(names) and not unnamed:
        return None
    stray = [cells[index] for index in (*unnamed, *range(len(names), len(cells))) if index < len(cells)]
    if len(cells) >= len(names) and not count_filled(stray):
        return None
    sizes = f"{counted(len(cells), 'value')} under {counted(len(names), 'column name')} ({', '.join(names)})"
    if len(cells) < len(names):
        return f"{sizes}; an empty value still needs its delimiter, and a text with a line break needs quotes"
    if unit == "line" and count_filled(cells[len(names) :]):
        return f"{sizes}; every column needs a name, and a text that holds the delimiter needs quotes"
    value = next(cell for cell in stray if cell.strip())
    return f"{value[:40]!r} stands under no column name; name its column or remove it"
