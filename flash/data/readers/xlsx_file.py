"""Reads the one sheet of an Excel workbook that holds the data. Cells become text, as they are in CSV."""

import io
import re
import shutil
import zipfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import count
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy
from python_calamine import CalamineError, CalamineWorkbook

from flash.core.errors import first_line
from flash.core.wording import counted
from flash.data.location import Record, SourceLocation
from flash.data.readers.data_file import (
    MAX_SHEET_CELLS,
    OVER_UNPACK_LIMIT,
    DataFile,
    RepeatCounter,
    exceeds_unpack_limit,
)
from flash.data.readers.table import TableRow, find_header, table_records, take_sample
from flash.data.readers.values import json_scalar

_STRING = re.compile(rb"<(?:\w+:)?si[\s/>]")
_REFERENCE = re.compile(rb"""\st=["']s["'][^<>]*>\s*(?:<[^<>]*>[^<>]*){0,2}?<(?:\w+:)?v[^<>]*>\s*(\d{1,9})""")
# With strings no longer than this, a sheet's own XML is most of its size.
_HARMLESS_BYTES = 256
# A sheet that spans more cells loses its empty rows and columns.
WIDE_SPAN = 2_000_000
# A cell with content. One that has only a style takes no room.
_CELL = re.compile(rb"""(<(?:\w+:)?c\s(?:[^<>]*\s)?r=["'])([A-Za-z]{1,3})(\d{1,9})(?=["'](?:[^<>]*[^/<>])?>)""")
# Its position follows from its neighbours', so it cannot be moved.
_UNPLACED_CELL = re.compile(rb"<(?:\w+:)?c(?![^<>]*\sr=)[\s>]")
_FORMULA = re.compile(rb"</(?:\w+:)?f>")
_ERROR_TYPE = re.compile(rb"""( t=["'])e(?=["'][^<>]{0,200}>)""")


def read_xlsx(file: DataFile) -> Iterator[Record]:
    """A row that calamine would read wrongly, such as one with a merged cell, comes as a fault."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            if exceeds_unpack_limit(file.path.stat().st_size, sum(member.file_size for member in archive.infolist())):
                raise file.error(OVER_UNPACK_LIMIT)
            members = _sheet_members(archive)
            _check_shared_strings(file, archive, members.values())
            stream, row_numbers = _for_calamine(file, archive, members)
            with stream, CalamineWorkbook.from_filelike(stream) as book:
                sheet = _choose(file, [book.get_sheet_by_name(name) for name in book.sheet_names])
            if sheet is None:
                return
            faults = _cell_faults(archive, members[sheet.name])
            if any(name.startswith("xl/media/") and not name.endswith("/") for name in archive.namelist()):
                advice = "to show them, put their paths in a column `image`"
                file.note(SourceLocation(file.name), f"skipped the pictures in it; {advice}")
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError, KeyError) as error:
        raise file.error(f"not a readable workbook ({first_line(error)}); save it as .xlsx, with no password") from None
    numbers = row_numbers.get(sheet.name) or range(1, sheet.end[0] + 2)
    for (top, _), (bottom, _) in sheet.merged_cell_ranges or ():
        for number in range(top + 2, min(bottom + 1, numbers[-1]) + 1):
            faults.setdefault(number, f"a cell is merged with row {top + 1}; unmerge it and give each row its value")
    yield from table_records(file, _rows(sheet, numbers, faults), "row")


def _choose(file: DataFile, sheets: list[Any]) -> Any:
    filled = [sheet for sheet in sheets if sheet.start is not None]
    if len(filled) < 2:
        return next(iter(filled), None)
    hinted = []
    for sheet in filled:
        sample = take_sample(_rows(sheet, count(1), {}))
        at = find_header(file, sample)
        if at is not None and file.count_hinted(sample[at][1]):
            hinted.append(sheet)
    if len(hinted) != 1:
        names = ", ".join(f"`{sheet.name}`" for sheet in hinted or filled)
        raise file.error(f"several sheets hold data ({names}); save the one to use as a file of its own")
    others = [f"`{sheet.name}`" for sheet in filled if sheet is not hinted[0]]
    skipped = f"{counted(len(others), 'sheet')} without the columns: {', '.join(others)}"
    file.note(SourceLocation(file.name), f"read the sheet `{hinted[0].name}` and skipped {skipped}")
    return hinted[0]


def _rows(sheet: Any, numbers: Iterable[int], faults: dict[int, str]) -> Iterator[TableRow]:
    last = 0
    for number, values in zip(numbers, sheet.iter_rows(), strict=False):
        yield from ((blank, [], faults.pop(blank, None)) for blank in range(last + 1, number))
        last = number
        yield number, [_text(value) for value in values], faults.pop(number, None)
    # Rows of formulas without results, which calamine takes to be past the end.
    for number, fault in faults.items():
        yield number, [], fault


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        # Excel shows 15 digits; the rest is noise from its arithmetic.
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.15g}"
    return str(json_scalar(value))


def _cell_faults(archive: zipfile.ZipFile, member: str) -> dict[int, str]:
    """By row number, the first cell that calamine reads as empty though it is not: a formula with no saved result."""
    faults: dict[int, str] = {}
    # A search is many times faster than parsing, and most sheets have no formula.
    if not any(map(_FORMULA.search, _member_chunks(archive, member))):
        return faults
    number = 0
    with archive.open(member) as stream:
        for _, row in ElementTree.iterparse(stream):
            if row.tag.endswith("}row"):
                number = int(row.get("r", number + 1))
                if fault := next(filter(None, map(_fault, row)), None):
                    faults[number] = fault
                row.clear()
    return faults


def _fault(cell: ElementTree.Element) -> str | None:
    name = f"cell {cell.get('r')}" if cell.get("r") else "a cell"
    value = cell.findtext("{*}v")
    if not value and cell.get("t") != "str" and cell.find("{*}f") is not None:
        return f"{name} holds a formula with no saved result; open the workbook in Excel and save it"
    return None


class _Used(NamedTuple):
    columns: list[bytes]
    rows: list[int]


def _for_calamine(
    file: DataFile, archive: zipfile.ZipFile, members: dict[str, str]
) -> tuple[IO[bytes], dict[str, list[int]]]:
    """The workbook without its sparse sheets' empty rows and columns, and by sheet the former numbers of their rows.

    calamine takes memory for every cell up to the farthest, filled or not. It also reads an error such as `#N/A` as
    an empty cell, so errors become text.
    """
    sparse = {}
    for name, member in members.items():
        used = _used(archive, member)
        cells = len(used.columns) * len(used.rows)
        if cells > MAX_SHEET_CELLS:
            raise file.error(f"the sheet `{name}` is over the limit of {MAX_SHEET_CELLS:,} cells; save it as CSV")
        if cells and _column_number(used.columns[-1]) * used.rows[-1] > max(WIDE_SPAN, 2 * cells):
            if any(map(_UNPLACED_CELL.search, _member_chunks(archive, member))):
                raise file.error(f"the sheet `{name}` has a cell far from the others; remove it, or save it as CSV")
            sparse[member] = used
    row_numbers = {name: sparse[member].rows for name, member in members.items() if member in sparse}
    with_errors = {one for one in members.values() if any(map(_ERROR_TYPE.search, _member_chunks(archive, one)))}
    stream = _rewritten(archive, sparse, with_errors) if sparse or with_errors else file.path.open("rb")
    return stream, row_numbers


def _used(archive: zipfile.ZipFile, member: str) -> _Used:
    columns = set()
    rows = set()
    for chunk in _member_chunks(archive, member):
        for _, column, row in _CELL.findall(chunk):
            columns.add(column)
            rows.add(row)
    return _Used(sorted(columns, key=_column_number), sorted(map(int, rows)))


def _rewritten(archive: zipfile.ZipFile, sparse: dict[str, _Used], with_errors: set[str]) -> IO[bytes]:
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as closed:
        for member in archive.namelist():
            with closed.open(member, "w") as target:
                if member in sparse or member in with_errors:
                    chunks = (_ERROR_TYPE.sub(rb"\1str", chunk) for chunk in _member_chunks(archive, member))
                    target.writelines(_renumbered(chunks, sparse[member]) if member in sparse else chunks)
                else:
                    with archive.open(member) as source:
                        shutil.copyfileobj(source, target)
    copy.seek(0)
    return copy


def _renumbered(chunks: Iterator[bytes], used: _Used) -> Iterator[bytes]:
    columns = {column: _column_name(number) for number, column in enumerate(used.columns, 1)}
    rows = {row: number for number, row in enumerate(used.rows, 1)}
    for chunk in chunks:
        yield _CELL.sub(lambda cell: b"%s%s%d" % (cell[1], columns[cell[2]], rows[int(cell[3])]), chunk)


def _column_number(name: bytes) -> int:
    number = 0
    for letter in name.upper():
        number = 26 * number + letter - ord("A") + 1
    return number


def _column_name(number: int) -> bytes:
    higher, last = divmod(number - 1, 26)
    return (_column_name(higher) if higher else b"") + bytes([ord("A") + last])


def _check_shared_strings(file: DataFile, archive: zipfile.ZipFile, sheets: Iterable[str]) -> None:
    """Refuse a workbook whose shared strings are too large once calamine has copied one for each cell."""
    lengths = _string_lengths(archive)
    if lengths.max(initial=0) <= _HARMLESS_BYTES:
        return
    repeats = RepeatCounter(file)
    for sheet in sheets:
        for chunk in _member_chunks(archive, sheet):  # A cell that a chunk's end cuts is missed: one in thousands.
            numbers = numpy.fromiter(map(int, _REFERENCE.findall(chunk)), int)
            repeats.add(lengths[numbers[numbers < len(lengths)]])


def _string_lengths(archive: zipfile.ZipFile) -> numpy.ndarray:
    """In bytes, with their markup."""
    starts = array("q")
    read = 0
    for member in archive.namelist():
        if member.lower() == "xl/sharedstrings.xml":
            for chunk in _member_chunks(archive, member):
                starts.extend(read + found.start() for found in _STRING.finditer(chunk))
                read += len(chunk)
    return numpy.diff(starts, append=read)


def _sheet_members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Where in the archive each sheet lies, by its name."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    ids = {sheet.attrib["name"]: value for sheet in sheets for key, value in sheet.items() if key.endswith("}id")}
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.attrib["Target"] for link in links}
    members = {name: targets[link] for name, link in ids.items() if link in targets}
    return {name: member[1:] if member.startswith("/") else f"xl/{member}" for name, member in members.items()}


def _member_chunks(archive: zipfile.ZipFile, member: str) -> Iterator[bytes]:
    """A member's XML, in chunks that cut no tag in two."""
    rest = b""
    with archive.open(member) as stream:
        while more := stream.read(2**20):
            whole, opening, begun = more.rpartition(b"<")
            if opening:
                yield rest + whole
                rest = b""
            rest += opening + begun
    yield rest
