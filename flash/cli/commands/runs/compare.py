"""`flash runs compare`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from flash.cli.options import Json
from flash.core.errors import InputError

if TYPE_CHECKING:
    from flash.core.wire import Run
    from flash.results.comparison import Pair

POINTS = 256
_HEADLINES = {"sft": "loss", "grpo": "reward", "opd": "kl"}


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Up to 8 runs.")],
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="What to draw. Default: the first run's loss, reward or kl.")
    ] = None,
    json: Json = False,
) -> None:
    """Put runs side by side: their results, what sets their specs apart, and one metric on one chart."""
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.cli.output.plot import plot
    from flash.results.comparison import MOST_RUNS
    from flash.results.run_verdicts import every_caveat

    if len(runs := list(dict.fromkeys(runs))) > MOST_RUNS:
        raise InputError(f"at most {MOST_RUNS} runs fit on one chart, and these are {len(runs)}")
    client = connect()
    found = [client.run(run) for run in runs]
    measured = [client.curves(run, POINTS).curves for run in runs]
    if metric and metric not in (names := sorted(set[str]().union(*measured))):
        raise InputError(f"--metric: these runs have no `{metric}`; they have {', '.join(names) or 'taken no step'}")
    metric = metric or _HEADLINES.get(found[0].algorithm, "loss")
    curves = [one.get(metric) for one in measured]
    comparison = client.compare(*runs)
    if json:
        console.print_json({"runs": found, **comparison.model_dump(), "metric": metric, "curves": curves})
        return
    columns = [_results(run) for run in found]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    rows += [[key, *map(_shown, values)] for key, values in comparison.differences.items()]
    console.print_table(["", *(f"{number}: {run}" for number, run in enumerate(runs, 1))], rows)
    for run in found:
        for caveat in every_caveat(run.verdict) if run.verdict else []:
            console.say(f"{run.id}: {caveat}.", "yellow")
    for caution in comparison.cautions:
        console.say(f"Caution: {caution}.", "yellow")
    for pair in comparison.pairs:
        console.say(_paired(pair))
    if any(curves):
        console.say(f"\n{_name_of(metric, found)}, by step", "bold")
        for line in plot(curves, min(console.out.width, 100)):
            console.out.print(line)


def _name_of(metric: str, runs: list["Run"]) -> str:
    """`held_out` is each run's own metric."""
    names = dict.fromkeys(run.best.name for run in runs if run.best and metric == "held_out")
    return " and ".join(names) or metric


def _results(run: "Run") -> dict[str, str]:
    from flash.cli.output.summary import steps_of
    from flash.core.wording import dollars, duration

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


def _paired(pair: "Pair") -> str:
    gain = f"a gain of {pair.gain:+.4g} in {pair.metric} (95% interval {pair.low:+.4g} to {pair.high:+.4g})"
    doubt = f" ({pair.open_cases:,} unscored or unfinished)" if pair.open_cases else ""
    return f"{pair.b} against {pair.a}, on the same {pair.cases:,} cases: {gain}: {pair.result}{doubt}."


def _shown(value: Any) -> str:
    """Names differ at their starts, and paths at their ends."""
    text = "-" if value is None else str(value).replace("\n", "\\n")
    return text if len(text) <= 36 else f"{text[:14]}...{text[-19:]}"
