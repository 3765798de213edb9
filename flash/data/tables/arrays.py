"""Files of plain integers and bytes, which are mapped and checked, since anyone may have written them."""

from pathlib import Path
from typing import Any

import numpy
from numpy.typing import ArrayLike, NDArray

from flash.core.errors import InputError

INTEGER = numpy.dtype("<i4")
INTEGER_LIMIT = 2**31
Integers = NDArray[numpy.int32]


def append_integers(path: Path, values: ArrayLike) -> None:
    """Creates the file, if need be."""
    with path.open("ab") as file:
        file.write(numpy.asarray(values, INTEGER).tobytes())


def read_bytes(file: Path) -> NDArray[numpy.uint8]:
    """They stay readable if the file is deleted."""
    return _mapped(file, numpy.dtype(numpy.uint8))


def read_integers(file: Path, below: int) -> Integers:
    """Raises InputError if one is negative or too large."""
    values = _mapped(file, INTEGER)
    if len(values) and not 0 <= int(values.min()) <= int(values.max()) < below:
        raise InputError(f"their `{file.name}` has a value that is out of range")
    return values


def read_offsets(file: Path, total: int, longest: int) -> Integers:
    """Where each part of a file of `total` values starts, and the last ends, by the `.lengths` beside it."""
    lengths = read_integers(file.with_suffix(".lengths"), below=longest + 1)
    if lengths.sum(dtype=numpy.int64) != total or total >= INTEGER_LIMIT:
        raise InputError(f"their `{file.name}` has the wrong length")
    return numpy.append(0, lengths.cumsum()).astype(numpy.int32)


def _mapped(file: Path, kind: numpy.dtype[Any]) -> NDArray[Any]:
    count = file.stat().st_size // kind.itemsize
    return numpy.memmap(file, kind, "r", shape=count) if count else numpy.empty(0, kind)
