"""The rows of an environment. Each use of a row gets a copy of its own, to change as it likes."""

import copy
import json
import os
import re
from array import array
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.data.location import SourceLocation

_DECODER = json.JSONDecoder()
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+>")  # As in the name of a PIL image.


class RawRow(NamedTuple):
    """A row before its columns are understood."""

    where: SourceLocation
    row: Any
    """A dict of columns, or an object with an `input`."""
    fault: str | None = None
    file: str | None = None
    """The data file that it is from."""


class SpooledRows:
    """Records that stand in a file, one a line. Only their offsets are held."""

    def __init__(self, path: str, sources: list[str]) -> None:
        self._sources = sources
        self._file = Path(path).open("rb")  # noqa: SIM115  It is read for as long as the process lives.
        self._offsets = array("q", accumulate(map(len, self._file), initial=0))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> RawRow:
        start, end = self._offsets[index : index + 2]
        line = os.pread(self._file.fileno(), end - start, start).decode()
        where, fields, fault, source = _DECODER.raw_decode(line)[0]
        return RawRow(SourceLocation._make(where), fields, fault, self._sources[source])


class OwnRows:
    """Rows that the user's code has made."""

    def __init__(self, rows: Any, name: str, unit: str = "row") -> None:
        rows = getattr(rows, "examples", rows)
        if hasattr(rows, "iterrows"):  # A pandas table.
            rows = rows.to_dict("records")
        if isinstance(rows, str | bytes | dict) or not isinstance(rows, Iterable):
            raise InputError(f"{name}: the environment's dataset must be a list of rows, not {type(rows).__name__}")
        # A table of the `datasets` library decodes a row's images each time that it is asked for the row.
        lazy = hasattr(rows, "__len__") and "Image(" in repr(getattr(rows, "features", ""))
        self._rows: Any = rows if lazy or isinstance(rows, list) else list(rows)
        self._name = name
        self._unit = unit
        if not self._rows:
            raise InputError(f"{name}: the environment's dataset is empty")

    def __len__(self) -> int:
        return len(self._rows)

    def fingerprint(self, input_of: Callable[[Any], object]) -> int:
        """A hash that changes with the rows' order or their inputs."""
        return hash(tuple(hash(_ADDRESS.sub("", repr(input_of(row)))) for row in self._rows))

    def __getitem__(self, index: int) -> RawRow:
        where = SourceLocation(self._name, index + 1, self._unit)
        row = self._rows[index]
        if isinstance(row, str):
            return RawRow(where, {"input": row})
        if not (isinstance(row, dict) or hasattr(row, "input")):
            return RawRow(where, {}, f"a row must be a dict, a string or a TaskExample, not {type(row).__name__}")
        return RawRow(where, copied(row))


Rows = SpooledRows | OwnRows


def copied(value: Any) -> Any:
    """A deep copy, by a short cut for plain data: copy.deepcopy would take most of the time of a check."""
    kind = type(value)
    if kind in (str, int, float, bool, bytes, type(None)):
        return value
    if kind is dict:
        return {key: copied(item) for key, item in value.items()}
    if kind is list:
        return [copied(item) for item in value]
    if kind.__name__ == "TaskExample" and hasattr(value, "__dict__"):
        clone = object.__new__(kind)
        clone.__dict__.update(copied(vars(value)))
        return clone
    try:
        return copy.deepcopy(value)
    except (TypeError, copy.Error):  # A lock or a connection is meant to be shared.
        return value
