"""Reads the one sheet of an Excel workbook that holds the data. Cells become text, as they are in CSV."""

import zipfile
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any
from xml.etree.ElementTree import ParseError

from flash.core.errors import first_line
from flash.core.wording import counted
from flash.data.location import Record, SourceLocation
from flash.data.readers.data_file import DataFile
from flash.data.readers.table import Row, find_header, table_records, take_sample
from flash.data.readers.values import json_scalar
from flash.data.readers.xlsx.cell_errors import cell_faults, has_pictures


def read_xlsx(file: DataFile) -> Iterator[Record]:
    from python_calamine import CalamineError, CalamineWorkbook

    from flash.data.readers.xlsx.gaps import without_gaps

    try:
        stream, row_numbers = without_gaps(file)
        with stream, CalamineWorkbook.from_filelike(stream) as book:
            sheet = _choose(file, [book.get_sheet_by_name(name) for name in book.sheet_names])
        if sheet is None:
            return
        faults = cell_faults(file.path, sheet.name)
        if has_pictures(file.path):
            file.note(
                SourceLocation(file.name),
                "skipped the pictures in it; to show them, put their paths in a column `image`",
            )
    except (CalamineError, zipfile.BadZipFile, ParseError, KeyError) as error:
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
    hinted = [sheet for sheet in filled if file.count_hinted(_header(file, sheet))]
    if len(hinted) != 1:
        names = ", ".join(f"`{sheet.name}`" for sheet in hinted or filled)
        raise file.error(f"several sheets hold data ({names}); save the one to use as a file of its own")
    others = [f"`{sheet.name}`" for sheet in filled if sheet is not hinted[0]]
    skipped = f"{counted(len(others), 'sheet')} without the columns: {', '.join(others)}"
    file.note(SourceLocation(file.name), f"read the sheet `{hinted[0].name}` and skipped {skipped}")
    return hinted[0]


def _header(file: DataFile, sheet: Any) -> list[str]:
    sample = take_sample(_rows(sheet, count(1), {}))
    at = find_header(file, sample)
    return [] if at is None else sample[at][1]


def _rows(sheet: Any, numbers: Iterable[int], faults: dict[int, str]) -> Iterator[Row]:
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
