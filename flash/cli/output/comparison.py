"""`flash runs compare`: runs side by side, and their curves on one chart."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich.text import Text

from flash.cli.output import console
from flash.cli.output.runs import steps_of
from flash.core.wire import Run
from flash.core.wording import dollars, duration
from flash.results.comparison import Comparison, Pair
from flash.results.curves import Curve
from flash.results.run_verdicts import every_caveat

HEIGHT = 13
MARGIN = 10
_COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red", "bright_blue", "bright_black")
_SHARED = ("*", "")


def show_comparison(runs: list[Run], comparison: Comparison, metric: str, curves: list[Curve | None]) -> None:
    """`curves` has that metric for each run that measured it."""
    columns = [_results(run) for run in runs]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    rows += [[key, *map(_shown, values)] for key, values in comparison.differences.items()]
    console.print_table(["", *(f"{number}: {run.id}" for number, run in enumerate(runs, 1))], rows)
    for run in runs:
        for caveat in every_caveat(run.verdict) if run.verdict else []:
            console.say(f"{run.id}: {caveat}.", "yellow")
    for caution in comparison.cautions:
        console.say(f"Caution: {caution}.", "yellow")
    for pair in comparison.pairs:
        console.say(_paired(pair))
    if any(curves):
        console.say(f"\n{_name_of(metric, runs)}, by step", "bold")
        for line in _plot(curves, min(console.terminal().width, 100)):
            console.terminal().print(line)


def _name_of(metric: str, runs: list[Run]) -> str:
    """`held_out` is each run's own metric."""
    names = dict.fromkeys(run.best.name for run in runs if run.best and metric == "held_out")
    return " and ".join(names) or metric


def _results(run: Run) -> dict[str, str]:
    verdict = run.verdict
    return {
        "state": run.state,
        "step": steps_of(run),
        "held out": f"{verdict.metric}, {verdict.cases:,} cases" if verdict else "-",
        "before, after": f"{verdict.before:.4g}, {verdict.after:.4g}" if verdict else "-",
        "gain": f"{verdict.gain:+.3g} ({verdict.low:+.3g} to {verdict.high:+.3g})" if verdict else "-",
        "verdict": verdict.label if verdict else "-",
        "time": duration(sum(attempt.seconds for attempt in run.attempts)),
        "cost": dollars(run.cost_usd),
    }


def _paired(pair: Pair) -> str:
    gain = f"a gain of {pair.gain:+.4g} in {pair.metric} (95% interval {pair.low:+.4g} to {pair.high:+.4g})"
    doubt = f" ({pair.open_cases:,} unscored or unfinished)" if pair.open_cases else ""
    return f"{pair.b} against {pair.a}, on the same {pair.cases:,} cases: {gain}: {pair.result}{doubt}."


def _shown(value: object) -> str:
    """Names differ at their starts, and paths at their ends."""
    text = "-" if value is None else str(value).replace("\n", "\\n")
    return text if len(text) <= 36 else f"{text[:14]}...{text[-19:]}"


def _plot(curves: Sequence[Curve | None], width: int) -> Iterator[Text]:
    """Each curve is drawn in its own digit, so that they can be told apart without colour."""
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
        label = console.number(low + (high - low) * row / (HEIGHT - 1), 3) if row % 4 == 0 else ""
        marks = (cells.get((row, column), " ") for column in range(width))
        line = Text.assemble((f"{label:>{MARGIN}} |", "dim"), *marks)
        line.rstrip()
        yield line
    yield Text(f"{'':>{MARGIN}} +{'-' * width}\n{'':>{MARGIN}}  {first}{last:>{width - 1},}", "dim")


def _trace(curve: Curve, first: int, last: int, width: int) -> dict[int, float]:
    """By column: the mean of the points in it, or between points a straight line."""
    columns = np.rint((np.array(curve.steps) - first) * (width - 1) / max(last - first, 1)).astype(int)
    taken = np.unique(columns)
    means = np.bincount(columns, curve.mean)[taken] / np.bincount(columns)[taken]
    return {column: float(np.interp(column, taken, means)) for column in range(taken[0], taken[-1] + 1)}
