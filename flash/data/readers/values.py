"""Turns the values of typed formats into what JSON can hold, the same way for each format."""

import math
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from flash.core.images import data_uri, format_of
from flash.data.location import Record, SourceLocation


class BadValueError(ValueError):
    """A value that training would lose. It spoils its own row only."""


def as_record(where: SourceLocation, value: Any) -> Record:
    """A record of a parsed row, with its keys trimmed. A bare string is its `input`."""
    if isinstance(value, str):
        return Record(where, {"input": value})
    if not isinstance(value, dict):
        kind = "null" if value is None else type(value).__name__
        return Record(where, {}, f"a row must be an object or a string, not {kind}")
    for key in value:
        if key != key.strip():
            names = [name.strip() for name in value]
            twice = repeated(names)
            if twice is not None:
                return Record(where, {}, f"two keys are named `{twice}`")
            return Record(where, dict(zip(names, value.values(), strict=True)))
    return Record(where, value)


def repeated(names: list[str]) -> str | None:
    """The first name that stands twice."""
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def json_scalar(value: Any) -> Any:
    """A value as JSON can hold it. Raises BadValueError for one that it cannot."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise BadValueError(f"holds {'NaN' if math.isnan(value) else 'an infinity'}, which is not a usable number")
        return value
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time():
        return value.date().isoformat()  # Excel and pandas keep a date as its midnight.
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        hours, rest = divmod(abs(value), timedelta(hours=1))
        return f"{'-' if value < timedelta() else ''}{hours}{str(rest).removeprefix('0')}"
    if isinstance(value, Decimal):
        return format(value, "f") if value.is_finite() else json_scalar(float(value))
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytes) and format_of(value):
        return data_uri(value)
    kind = "binary data" if isinstance(value, bytes) else f"a {type(value).__name__}"
    raise BadValueError(f"holds {kind}, which is neither text nor an image that Flash reads; remove it or convert it")
