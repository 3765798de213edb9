"""Finds a spreadsheet's error values, such as `#N/A`, which a failed formula leaves in place of a text."""

from pathlib import Path
from typing import Any

from flash.data.formats.columns import Columns
from flash.data.readers.data_file import format_of

ERROR_CELL = "a spreadsheet's error value, such as #N/A"

_TABLES = (".csv", ".tsv", ".xlsx")
# Excel writes them into CSV in the language of its menus.
_ERRORS = frozenset(
    (
        *("#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#FIELD!"),
        *("#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!", "#GETTING_DATA", "#ERROR!"),
        *("#NV", "#BEZUG!", "#WERT!", "#ZAHL!", "#ÜBERLAUF!"),
        *("#VALEUR!", "#NOM?", "#NOMBRE!", "#NUL!"),
        *("#N/D", "#¡REF!", "#¡VALOR!", "#¡DIV/0!", "#¿NOMBRE?", "#¡NUM!", "#¡NULO!"),
        *("#VALOR!", "#NOME?", "#NÚM!", "#RIF!", "#VALORE!"),
        *("#N/B", "#VERW!", "#WAARDE!", "#DEEL/0!", "#NAAM?", "#GETAL!"),
        *("#Н/Д", "#ССЫЛКА!", "#ЗНАЧ!", "#ДЕЛ/0!", "#ИМЯ?", "#ЧИСЛО!"),  # noqa: RUF001
    )
)


def is_error_cell(cell: Any, file: str | None) -> bool:
    """In JSON it is text, which a dataset about spreadsheets may well mean. `file` is None where code read the row."""
    return isinstance(cell, str) and cell.strip() in _ERRORS and _may_be_a_table(file)


def has_error_in_prompt(fields: dict[str, Any], columns: Columns, file: str | None) -> bool:
    """Whether a column that the prompt is made of holds one."""
    if is_error_cell(fields[columns.input], file):
        return True
    others = (*columns.context, *columns.extras.values())
    return bool(others) and any(is_error_cell(fields[name], file) for name in others)


def _may_be_a_table(file: str | None) -> bool:
    return file is None or format_of(Path(file)) in _TABLES
