"""Closes the gaps in a sparse workbook. calamine takes memory for every cell up to the farthest, filled or not."""

import io
import re
import shutil
import zipfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from flash.data.readers.data_file import DataFile
from flash.data.readers.limits import MOST_SHEET_CELLS, SWOLLEN, is_swollen
from flash.data.readers.xlsx.cell_errors import member_chunks, sheet_members
from flash.data.readers.xlsx.shared_strings import count_shared_strings

# A sheet that spans more cells loses its empty rows and columns.
WIDE_SPAN = 2_000_000
# A cell with content. One that has only a style takes no room.
_CELL = re.compile(rb"""(<(?:\w+:)?c\s(?:[^<>]*\s)?r=["'])([A-Za-z]{1,3})(\d{1,9})(?=["'](?:[^<>]*[^/<>])?>)""")
# Its place follows from its neighbours', so it cannot be moved.
_UNPLACED_CELL = re.compile(rb"<(?:\w+:)?c(?![^<>]*\sr=)[\s>]")


class Workbook(NamedTuple):
    """What calamine is to read."""

    stream: IO[bytes]
    row_numbers: dict[str, list[int]]
    """For each sheet whose gaps were closed, the number that each of its rows has in the user's file."""


class _Used(NamedTuple):
    columns: list[bytes]
    rows: list[int]


def without_gaps(file: DataFile) -> Workbook:
    """The file itself, unless a sheet needs it."""
    with zipfile.ZipFile(file.path) as archive:
        if is_swollen(file.path.stat().st_size, sum(member.file_size for member in archive.infolist())):
            raise file.error(SWOLLEN)
        members = sheet_members(archive)
        count_shared_strings(file, archive, members.values())
        sparse = {}
        for name, member in members.items():
            columns, rows = used = _used(archive, member)
            if len(columns) * len(rows) > MOST_SHEET_CELLS:
                raise file.error(f"the sheet `{name}` is over the limit of {MOST_SHEET_CELLS:,} cells; save it as CSV")
            if rows and _column_number(columns[-1]) * rows[-1] > max(WIDE_SPAN, 2 * len(columns) * len(rows)):
                if any(map(_UNPLACED_CELL.search, member_chunks(archive, member))):
                    raise file.error(f"the sheet `{name}` has a cell far from the others; remove it, or save it as CSV")
                sparse[member] = used
        if not sparse:
            return Workbook(file.path.open("rb"), {})
        row_numbers = {name: sparse[member].rows for name, member in members.items() if member in sparse}
        return Workbook(_closed_up(archive, sparse), row_numbers)


def _used(archive: zipfile.ZipFile, member: str) -> _Used:
    columns = set()
    rows = set()
    for chunk in member_chunks(archive, member):
        for _, column, row in _CELL.findall(chunk):
            columns.add(column)
            rows.add(row)
    return _Used(sorted(columns, key=_column_number), sorted(map(int, rows)))


def _closed_up(archive: zipfile.ZipFile, sparse: dict[str, _Used]) -> IO[bytes]:
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as closed:
        for member in archive.namelist():
            with closed.open(member, "w") as target:
                if member in sparse:
                    target.writelines(_renumbered(member_chunks(archive, member), sparse[member]))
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
