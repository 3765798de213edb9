"""`flash runs compare`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from flash.cli.options import Json
from flash.core.errors import InputError

if TYPE_CHECKING:
    from flash.core.wire import Run

MOST_RUNS = 8
POINTS = 256
_HEADLINES = {"sft": "loss", "grpo": "reward", "opd": "kl"}


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help=f"Up to {MOST_RUNS} runs.")],
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="What to draw. Default: the first run's loss, reward or kl.")
    ] = None,
    json: Json = False,
) -> None:
    """Put runs side by side: their results, what sets their specs apart, and one metric on one chart."""
    from flash.cli import console
    from flash.cli.embedded import connect
    from flash.cli.plot import plot

    if len(runs := list(dict.fromkeys(runs))) > MOST_RUNS:
        raise InputError(f"at most {MOST_RUNS} runs fit on one chart, and these are {len(runs)}")
    client = connect()
    found, measured = [client.run(run) for run in runs], [client.curves(run, POINTS).curves for run in runs]
    if metric and metric not in (names := sorted(set[str]().union(*measured))):
        raise InputError(f"--metric: these runs have no `{metric}`; they have {', '.join(names) or 'taken no step'}")
    metric = metric or _HEADLINES.get(found[0].algorithm, "loss")
    curves, differences = [one.get(metric) for one in measured], _differences(found)
    if json:
        console.print_json({"runs": found, "differences": differences, "metric": metric, "curves": curves})
        return
    columns = [_results(run) for run in found]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    rows += [[key, *map(_shown, values)] for key, values in differences.items()]
    console.print_table(["", *(f"{number}: {run}" for number, run in enumerate(runs, 1))], rows)
    if len({(run.verdict.metric, run.verdict.cases) for run in found if run.verdict}) > 1:
        console.say("These verdicts differ in their metric or their cases, so they do not rank the runs.", "yellow")
    if any(curves):
        console.say(f"\n{metric}, by step", "bold")
        for line in plot(curves, min(console.out.width, 100)):
            console.out.print(line)


def _results(run: "Run") -> dict[str, str]:
    from flash.cli.summary import steps_of
    from flash.core.wording import dollars, duration

    verdict = run.verdict
    return {
        "state": run.state,
        "step": steps_of(run),
        "held out": f"{verdict.metric}, {verdict.cases:,} cases" if verdict else "-",
        "before, after": f"{verdict.before:.4g}, {verdict.after:.4g}" if verdict else "-",
        "gain": f"{verdict.gain:+.3g} ({verdict.low:+.3g} to {verdict.high:+.3g})" if verdict else "-",
        "verdict": verdict.result if verdict else "-",
        "time": duration(sum(attempt.seconds for attempt in run.attempts)),
        "cost": dollars(run.cost_usd),
    }


def _differences(runs: list["Run"]) -> dict[str, list[Any]]:
    """By key, as `--set` names it, each run's value."""
    specs = [_keys(run.spec) for run in runs]
    values = {key: [spec.get(key) for spec in specs] for spec in specs for key in spec}
    return {key: some for key, some in values.items() if any(one != some[0] for one in some)}


def _keys(spec: dict[str, Any]) -> dict[str, Any]:
    tables = {name: table for name, table in spec.items() if isinstance(table, dict)}
    inner = {f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()}
    return {key: value for key, value in spec.items() if key not in tables} | inner


def _shown(value: Any) -> str:
    """Names differ at their starts, and paths at their ends."""
    text = "-" if value is None else str(value).replace("\n", "\\n")
    return text if len(text) <= 36 else f"{text[:14]}...{text[-19:]}"
