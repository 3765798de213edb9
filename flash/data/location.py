"""Source locations: where in a user's files a row or a fault stands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flash.core.errors import InputError


class SourceLocation(NamedTuple):
    """A file, and a line or row in it."""

    file: str
    line: int | None = None
    unit: str = "line"
    """`row` where the source has no lines, as in Parquet or a list in Python."""

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file} {self.unit} {self.line}"


def first_few(locations: Sequence[SourceLocation], after: SourceLocation | None = None) -> str:
    """The first three, for a message. A file is named once for neighbours in it; `after` has just been named."""
    named = [
        f"{location.unit} {location.line}" if last and last.file == location.file else str(location)
        for last, location in zip([after, *locations[:2]], locations[:3], strict=False)
    ]
    return ", ".join([*named, "..."] if len(locations) > 3 else named)


class Record(NamedTuple):
    """One row of a data file."""

    where: SourceLocation
    fields: dict[str, Any]
    """Only what JSON can hold."""
    fault: str | None = None
    """Why the row cannot be read. The rows after it still can."""


class LocatedError(InputError):
    """A fault at a known source location."""

    def __init__(self, where: SourceLocation, cause: str) -> None:
        super().__init__(f"{where}: {cause}")
        self.where = where
        self.cause = cause
