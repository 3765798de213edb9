"""Keeps the rejected answers among an environment's rows from being trained, or scored against."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from flash.core.errors import InputError
from flash.data.formats.columns import ColumnFinder, Columns
from flash.data.formats.ratings import Ratings, RejectedError, Table
from flash.envs.server.adapter import AdaptedRow

_USUAL_NAMES = ColumnFinder(lenient=True)
_MADE_BY_CODE = ColumnFinder("input", "target")
_KEY_OR_PARAMETER = re.compile(r"""["'(,]\s*(\w+)(?=\s*["'),:])""")


class RowRatings:
    def __init__(self, finder: ColumnFinder, folder: Path, rows: Callable[[], Iterable[Any]]) -> None:
        """`folder` holds the code; `rows` gives all that it trains on or holds out."""
        self._finder = finder
        self._folder = folder
        self._rows = rows
        self._ratings = Ratings(self._table)

    def apply(self, row: AdaptedRow, given: Any) -> None:
        """Raises RejectedError for a row that is to be dropped."""
        if getattr(row.example, "output", None) is None:
            return
        rejection = self._ratings.rejection(*self._cells(given))
        if not rejection:
            return
        # The code may train a judge on this very column. It keeps the row, but Flash takes no reference from that.
        if rejection.column.rpartition(".")[2] in self._names_in_code:
            row.is_rejected = True
            return
        rejection.require_certain()
        raise RejectedError(rejection.reason)

    @cached_property
    def _names_in_code(self) -> set[str]:
        code = (file.read_text(errors="replace") for file in self._folder.rglob("*.py"))
        return {name for text in code for name in _KEY_OR_PARAMETER.findall(text)}

    def _table(self) -> Table:
        for given in self._rows():
            with suppress(InputError):  # It is reported when its turn comes.
                yield self._cells(given)

    def _cells(self, given: Any) -> tuple[dict[str, Any], Columns]:
        """With their roles, also where the user's code made the example itself."""
        if isinstance(given, dict):
            fields = self._finder.with_nested(given)
            return fields, self._finder.find(fields)
        output = getattr(given, "output", None)
        fields = getattr(given, "record", None) or {}
        with suppress(InputError):
            columns = _USUAL_NAMES.find(fields)
            if columns.is_conversation or str(fields.get(columns.output or "")) == str(output):
                return fields, columns
        # The cell that the output was taken from does not rate it.
        fields = {name: cell for name, cell in fields.items() if str(cell) != str(output)}
        fields |= {"input": getattr(given, "input", None), "target": output}
        return fields, _MADE_BY_CODE.find(fields)
