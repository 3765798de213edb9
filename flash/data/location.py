"""Where in a user's files something stands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flash.core.errors import InputError


class SourceLocation(NamedTuple):
    file: str
    line: int | None = None
    unit: str = "line"
    """`row` where the source has no lines, as in Parquet or a list in Python."""

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file} {self.unit} {self.line}"


def first_few(places: Sequence[SourceLocation], after: SourceLocation | None = None) -> str:
    """A file is named once for the places in it that follow each other. `after` has just been named."""
    named = [
        f"{place.unit} {place.line}" if last and last.file == place.file else str(place)
        for last, place in zip([after, *places[:2]], places[:3], strict=False)
    ]
    return ", ".join(named + ["..."] * (len(places) > 3))


class Record(NamedTuple):
    """One row of a data file."""

    where: SourceLocation
    fields: dict[str, Any]
    """Only what JSON can hold."""
    fault: str | None = None
    """Why the row cannot be read. The rows after it still can."""


class LocatedError(InputError):
    """A fault at a known place."""

    def __init__(self, where: SourceLocation, cause: str) -> None:
        super().__init__(f"{where}: {cause}")
        self.where = where
        self.cause = cause
