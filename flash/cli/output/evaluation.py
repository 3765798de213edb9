"""An evaluation's models side by side, and the paired difference of each two."""

from flash.cli.output import console
from flash.core.evaluation import Evaluation, ModelPair
from flash.core.ids import is_checkpoint_ref
from flash.core.verdict import LOWER_IS_BETTER
from flash.core.wording import counted, dollars


def show_evaluation(evaluation: Evaluation) -> None:
    """The held-out cases' table, and then each suite's."""
    _show_table(evaluation, with_costs=True)
    for suite in evaluation.suites:
        _show_table(suite, with_costs=False)
    if unknown := [one.model for one in evaluation.models if not is_checkpoint_ref(one.source)]:
        console.say(f"Flash does not know the training data of {', '.join(unknown)}.", "dim")


def _show_table(evaluation: Evaluation, with_costs: bool) -> None:
    direction = " (lower is better)" if evaluation.metric in LOWER_IS_BETTER else ""
    console.say(f"\nHeld-out {evaluation.metric}{direction}, on {counted(evaluation.cases, 'case')}", "bold")
    headings = ["model", "score", "95% interval", "unscored", "cut off", *(["latency", "cost"] if with_costs else [])]
    rows = []
    for one in evaluation.models:
        interval = f"{console.number(one.low, 3)} to {console.number(one.high, 3)}"
        latency = "-" if one.latency_seconds is None else f"{console.number(one.latency_seconds, 2)} s"
        cost = "unknown" if one.cost_usd is None else dollars(one.cost_usd)
        row = [one.model, console.number(one.score), interval, one.unscored, one.cut_off, latency, cost]
        rows.append(row[: len(headings)])
    console.print_table(headings, rows)
    for pair in evaluation.pairs:
        console.say(_sentence(pair))
        for caveat in pair.caveats:
            console.say(f"  - {caveat}", "red" if caveat in pair.regressions else "yellow")
    for caveat in evaluation.caveats:
        console.say(f"  - {caveat}", "yellow")


def _sentence(pair: ModelPair) -> str:
    relation = "is not clearly different from" if pair.result == "no clear change" else f"is {pair.result} than"
    gain = f"a gain of {pair.gain:+.3g} (95% interval {pair.low:+.3g} to {pair.high:+.3g})"
    return f"{pair.b} {relation} {pair.a}{pair.label.removeprefix(pair.result)}: {gain}."
