"""A RowTable's tokens as plain arrays of integers. Unlike Arrow's own files, they are safe to read from anyone."""

from pathlib import Path
from typing import Any

import numpy
import pyarrow
from numpy.typing import NDArray

from flash.core.errors import InputError
from flash.data.tables.arrays import INTEGER_LIMIT, append_integers, read_integers, read_offsets
from flash.data.tables.examples import ExampleTable
from flash.data.tables.rows import LISTS, SCHEMA, RowTable

_MISFIT = "a row's turns do not fit its tokens"


def write_rows(rows: RowTable, folder: Path) -> None:
    """Fills an empty folder."""
    append_integers(folder / "example", rows.table["example"].to_numpy())
    for name in LISTS:
        for chunk in rows.table[name].chunks:
            append_integers(folder / name, chunk.flatten())
            append_integers(folder / f"{name}.lengths", chunk.value_lengths())


def rows_from(folder: Path, source: ExampleTable, vocabulary: int, most_pieces: int = 0) -> RowTable:
    """Maps those files. Raises InputError unless every index and token in them is in range.

    With `most_pieces`, the examples are documents, which may have so many rows in all.
    """
    numbers = read_integers(folder / "example", below=len(source))
    is_repeated = not most_pieces and len(numpy.unique(numbers)) < len(numbers)
    if not 0 < len(numbers) <= (most_pieces or len(source)) or is_repeated:
        raise InputError("they have no row, or one twice")
    prompts, tokens, bounds = lists = [
        _read_lists(folder / name, len(numbers), below=INTEGER_LIMIT if name == "turn_bounds" else vocabulary)
        for name in LISTS
    ]
    most_bounds = 3 * len(numbers) if most_pieces else source.table.nbytes
    if len(bounds.values) > most_bounds:  # Before measuring them takes memory.
        raise InputError("they have more turns than the data could hold")
    return RowTable(source, pyarrow.table([numbers, *lists, *_sizes(prompts, tokens, bounds)], schema=SCHEMA))


def _read_lists(file: Path, count: int, below: int) -> pyarrow.ListArray:
    values = read_integers(file, below)
    offsets = read_offsets(file, len(values), longest=len(values))
    if len(offsets) != count + 1:
        raise InputError(f"their `{file.name}` has the wrong length")
    return pyarrow.ListArray.from_arrays(offsets, values)


def _sizes(prompts: pyarrow.ListArray, tokens: pyarrow.ListArray, bounds: pyarrow.ListArray) -> list[NDArray[Any]]:
    """The columns of `Sizes`, for all rows at once: measuring each in turn would hold up the trainer's start."""
    turns, spare = numpy.divmod(bounds.value_lengths().to_numpy(), 3)
    if spare.any():
        raise InputError(_MISFIT)
    kept, start, end = bounds.values.to_numpy().astype(numpy.int64).reshape(-1, 3).T
    has_turns = turns > 0
    firsts = (turns.cumsum() - turns)[has_turns]
    last_end = numpy.roll(end, 1)
    last_end[firsts] = 0

    def by_row(reduction: numpy.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        column = numpy.zeros(len(turns), numpy.int64)
        column[has_turns] = reduction.reduceat(values, firsts)
        return column

    is_sound = (kept <= last_end) & (numpy.maximum(kept, 1) <= start) & (start < end)
    if not is_sound.all() or (by_row(numpy.add, end - kept) != tokens.value_lengths().to_numpy()).any():
        raise InputError(_MISFIT)
    prompt = prompts.value_lengths().to_numpy()
    in_samples = by_row(numpy.add, numpy.where(kept == last_end, end - kept, end))
    return [
        prompt,
        numpy.where(has_turns, in_samples, prompt),
        by_row(numpy.add, end - start),
        by_row(numpy.maximum, end),
        by_row(numpy.maximum, end - start),
    ]
