"""A sweep's trials, side by side."""

from typing import Any

from flash.cli.output import console
from flash.core.sweep import Sweep, Trial, describe_values
from flash.core.verdict import LOWER_IS_BETTER
from flash.core.wire import Run
from flash.plan.halving import rungs_for
from flash.spec.sweep import SweepSpec


def sweep_as_json(run: Run) -> dict[str, Any]:
    """The job, with its `sweep`'s fields among its own. So `best` is the winner's run."""
    assert run.sweep
    return run.model_dump(mode="json") | run.sweep.model_dump(mode="json")


def show_trials(sweep: Sweep) -> None:
    """A row for each trial, with its score at each rung."""
    rungs = rungs_for(len(sweep.trials))
    keys = list(sweep.trials[0].values)
    rows = []
    for trial in sweep.trials:
        scores = [console.number(one.score) for one in trial.scores]
        scores += ["-"] * (len(rungs) - len(scores))
        rows.append([trial.run, *(str(trial.values[key]) for key in keys), *scores, _outcome(trial, sweep)])
    console.say()
    if sweep.metric:
        direction = "lower" if sweep.metric in LOWER_IS_BETTER else "higher"
        cases = f"{sweep.cases:,} validation cases"
        console.say(f"{sweep.metric} ({direction} is better) on {cases}, by the share of a trial's steps:")
    names = [key.removeprefix("train.") for key in keys]
    console.print_table(["trial", *names, *(f"{rung.share:.0%}" for rung in rungs), ""], rows)


def show_grid(spec: SweepSpec) -> None:
    """For `--dry-run`."""
    console.say(f"\n{len(spec.points)} trials, of which the steps above are the largest's:", "bold")
    for values in spec.points:
        console.say(f"  {describe_values(values)}")


def _outcome(trial: Trial, sweep: Sweep) -> str:
    if trial.stopped_at is not None:
        return f"{'diverged' if trial.diverged else 'stopped'} at step {trial.stopped_at:,}"
    return "best" if trial.run == sweep.best else ""
