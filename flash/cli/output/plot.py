"""Curves in a terminal. Each is drawn in its own digit, so that they can be told apart without colour."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich.text import Text

from flash.cli.output.console import number
from flash.results.curves import Curve

HEIGHT = 13
MARGIN = 10
_COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red", "bright_blue", "bright_black")
_SHARED = ("*", "")


def plot(curves: Sequence[Curve | None], width: int) -> Iterator[Text]:
    width = max(width - MARGIN - 2, 20)
    first = min(1, *(curve.steps[0] for curve in curves if curve))
    last = max(curve.steps[-1] for curve in curves if curve)
    traces = {place: _trace(curve, first, last, width) for place, curve in enumerate(curves) if curve}
    values = [value for trace in traces.values() for value in trace.values()]
    low = min(values)
    high = max(values)
    cells: dict[tuple[int, int], tuple[str, str]] = {}
    for place, trace in traces.items():
        for column, value in trace.items():
            cell = round((HEIGHT - 1) * (value - low) / (high - low)) if high > low else 0, column
            cells[cell] = _SHARED if cell in cells else (str(place + 1), _COLOURS[place])
    for row in reversed(range(HEIGHT if high > low else 1)):
        label = number(low + (high - low) * row / (HEIGHT - 1), 3) if row % 4 == 0 else ""
        marks = (cells.get((row, column), " ") for column in range(width))
        (line := Text.assemble((f"{label:>{MARGIN}} |", "dim"), *marks)).rstrip()
        yield line
    yield Text(f"{'':>{MARGIN}} +{'-' * width}\n{'':>{MARGIN}}  {first}{last:>{width - 1},}", "dim")


def _trace(curve: Curve, first: int, last: int, width: int) -> dict[int, float]:
    """By column: the mean of the points in it, or between points a straight line."""
    columns = np.rint((np.array(curve.steps) - first) * (width - 1) / max(last - first, 1)).astype(int)
    taken = np.unique(columns)
    means = np.bincount(columns, curve.mean)[taken] / np.bincount(columns)[taken]
    return {column: float(np.interp(column, taken, means)) for column in range(taken[0], taken[-1] + 1)}
