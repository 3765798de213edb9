"""`flash runs`."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from flash.cli.connection import connect
from flash.cli.options import Background, Json, RequireGain, TrustRemoteCode, Yes, confirm_deleting, group
from flash.cli.output import console
from flash.core.errors import ConflictError, FlashError, InputError, NotFoundError
from flash.core.states import RunState
from flash.spec.algorithms import objective_of

app = group("List, watch, compare, cancel, resume and delete runs.")

TABLE_ROWS = 50
CHART_POINTS = 256
# A cloud's API may fail for a moment, so a cancel waits out that many.
MOST_TROUBLED_POLLS = 30

Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep watching until the run ends.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `flash runs list` shows it.")]
Change = Literal["better", "worse", "same", "unscored", "unfinished", "crashed", "all"]


@app.command("list")
def list_runs(
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=0, help=f"0 is all. Default: {TABLE_ROWS}, or all with --json.")
    ] = None,
    project: Annotated[str | None, typer.Option(metavar="P", help="Only this project's, by name or id.")] = None,
    state: Annotated[RunState | None, typer.Option(metavar="S", help="Only those in this state, as running.")] = None,
    json: Json = False,
) -> None:
    """List runs, newest first."""
    from flash.cli.output.runs import show_runs

    most = (TABLE_ROWS if limit is None and not json else limit) or None
    found = connect().runs(project, state, most and most + 1)  # One more tells whether there are more.
    runs = found[:most]
    console.result(runs, json, partial(show_runs, is_filtered=bool(project or state), has_more=len(found) > len(runs)))


@app.command()
def status(run: RunId, follow: Follow = False, require_gain: RequireGain = None, json: Json = False) -> None:
    """Show a run's state and its verdict: held-out scores before and after training."""
    from flash.cli.follow import require_cases, watch

    client = connect()
    current = client.run(run)
    if require_gain is not None:
        require_cases(current.spec.get("train", {}).get("eval_examples"))
    watch(client, current, json, follow, min_gain=require_gain)


@app.command()
def log(run: RunId, follow: Follow = False, json: Json = False) -> None:
    """Print a run's log."""
    from flash.cli.follow import following, log_lines

    client = connect()
    everything = []
    client.run(run)  # A wrong id or URL is told at once, not waited out.
    with following(client, run, f"flash runs log {run} -f") if follow else nullcontext():
        for line in log_lines(client, run, follow):
            if json:
                everything.append(line)
            else:
                warning = "warning: " if line.level == "warning" else ""
                console.say(f"{line.time.astimezone():%H:%M:%S} {warning}{line.text}")
    if json:
        console.print_json(everything)
    if follow and client.run(run).state is not RunState.DONE:
        raise typer.Exit(1)


@app.command()
def metrics(run: RunId, json: Json = False) -> None:
    """Show a run's loss, its reward with each part, and its speed, step by step."""
    from flash.cli.output.runs import show_metrics

    client = connect()
    console.result(client.metrics(run), json, lambda steps: show_metrics(client.run(run), steps))


@app.command()
def checkpoint(run: RunId, json: Json = False) -> None:
    """List a run's checkpoints."""
    from flash.cli.output.runs import show_checkpoints

    console.result(connect().checkpoints(run), json, partial(show_checkpoints, run))


@app.command()
def cancel(run: RunId, json: Json = False) -> None:
    """Stop a run. It saves the step that it is on, and can be resumed."""
    from flash.cli.follow import pause, watch

    client = connect()
    current = client.cancel(run)
    troubled_polls = 0
    with console.status("waiting for the worker to save and stop"):
        while current.state.ended and not current.is_settled:
            troubled_polls = troubled_polls + 1 if current.machine_problem else 0
            if troubled_polls > MOST_TROUBLED_POLLS:
                raise FlashError(
                    f"{run} is cancelled, but its machine is not stopped yet: {current.machine_problem}. "
                    "The server ends it as soon as it can"
                )
            pause(client)
            current = client.run(run)
    watch(client, current, json, follow=False)


@app.command()
def resume(
    run: RunId,
    max_cost_usd: Annotated[float | None, typer.Option(metavar="X", help="Let it spend this much from now on.")] = None,
    max_wall_seconds: Annotated[
        float | None, typer.Option(metavar="N", help="Let it use this much machine time from now on.")
    ] = None,
    background: Background = False,
    json: Json = False,
) -> None:
    """Resume a cancelled or failed run from its latest checkpoint. Its cost and time caps count from zero again."""
    from pydantic import ValidationError

    from flash.cli.follow import show_line, watch
    from flash.common.settings import load_settings
    from flash.core.machines import LOCAL_PROVIDERS
    from flash.core.wire import Allowance
    from flash.spec.schema import GpuSpec

    try:
        allowance = Allowance(max_cost_usd=max_cost_usd, max_wall_seconds=max_wall_seconds)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"--{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}") from None
    named = GpuSpec.model_validate(connect().run(run).spec.get("gpu", {})).named_providers
    here = not LOCAL_PROVIDERS.isdisjoint(named or load_settings().default_providers)
    client = connect(to_train=here, fresh=True)
    _, offset = client.log(run)
    resumed = client.resume(run, allowance)
    lines, offset = client.log(run, offset)
    for line in lines:  # Also in the background: they name the allowance.
        show_line(line)
    watch(client, resumed, json, follow=not background, offset=offset)


@app.command()
def delete(run: RunId, yes: Yes = False, json: Json = False) -> None:
    """Delete a run that has ended: its checkpoints, samples, metrics and log. Its bill stays."""
    client = connect()
    current = client.run(run)
    if not current.state.ended:
        raise ConflictError(f"{run} is still {current.state}; cancel it first, with `flash runs cancel {run}`")
    confirm_deleting(f"{run} ({current.state}, {current.algorithm} on {current.model}) and its checkpoints", yes)
    client.delete(run)
    console.result({"id": run, "deleted": True}, json, f"Deleted {run}. What it cost stays in `flash usage`.")


@app.command()
def samples(
    run: RunId,
    step: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Which step. Default: the last that a checkpoint has stored.")
    ] = None,
    group: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only this group of the step, from 1.")] = None,
    cases: Annotated[
        Change | None, typer.Option(help="Show the verdict's held-out cases instead, the largest change first.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="How many to print; 0 is all. --json has all.")] = 8,
    json: Json = False,
) -> None:
    """Show the episodes of a step with rollouts, group by group, or the held-out cases that got better or worse."""
    from flash.cli.output.samples import show_cases, show_step
    from flash.core.wire import CASES_FILE, EPISODES_FILE

    if cases and (step or group):
        raise typer.BadParameter("held-out cases belong to no --step or --group", param_hint="--cases")
    client = connect()
    current = client.run(run)
    if current.sweep:
        raise current.sweep.refusal(run)
    if cases:
        if not current.verdict or CASES_FILE not in current.verdict_files:
            raise NotFoundError(f"{run} has no verdict{'' if current.state.ended else ' yet'}, and so no cases to show")
        with client.downloaded(current.verdict_files[CASES_FILE], CASES_FILE) as file:
            return show_cases(file, current.verdict.metric, change=cases, limit=limit, json=json)
    # From the file, since the server's own route leaves out the token ids and limits a step's size.
    saved = [one for one in client.checkpoints(run, pruned=True) if EPISODES_FILE in one.files]
    if not saved:
        advice = "`--cases all` shows a verdict's cases"
        raise NotFoundError(f"{run} has no episodes: GRPO and OPD store theirs with each checkpoint. {advice}")
    step = step or saved[-1].step
    holder = next((one for one in saved if one.step >= step), None)
    if holder is None:
        raise NotFoundError(f"{run} has stored its episodes only up to step {saved[-1].step}")
    with client.downloaded(holder.files[EPISODES_FILE], EPISODES_FILE) as file:
        show_step(current, step, file, only=group, limit=limit, json=json)


@app.command()
def audit(
    subject: Annotated[str, typer.Argument(metavar="RUN", help="A run, or the folder of a bundle.")],
    to: Annotated[Path | None, typer.Option("--to", metavar="DIR", help="Keep the run's bundle there.")] = None,
    with_model: Annotated[bool, typer.Option("--with-model", help="Put the base model into the bundle too.")] = False,
    model: Annotated[
        Path | None, typer.Option(metavar="DIR", exists=True, file_okay=False, help="A copy of the base model.")
    ] = None,
    weights: Annotated[bool, typer.Option(help="Load the model, to rebuild weights and score samples.")] = True,
    strict: Annotated[bool, typer.Option("--strict", help="Also exit with 1 if anything is unchecked.")] = False,
    trust_remote_code: TrustRemoteCode = False,
    json: Json = False,
) -> None:
    """Check that a run trained what it says, from its record. A bundle needs no server and no network."""
    from flash.audit import runner
    from flash.audit.bundle import AuditBundle
    from flash.audit.download import add_model, fetch_bundle, find_model
    from flash.cli.output.checks import show_audit
    from flash.core.ids import is_run_id

    if with_model and not to:
        raise typer.BadParameter("it goes with --to", param_hint="--with-model")
    if not is_run_id(subject) and not Path(subject).is_dir():
        raise NotFoundError(f"`{subject}` is neither a run's id nor a folder; `flash runs list` shows the ids")
    if to and not is_run_id(subject):
        raise typer.BadParameter(f"{subject} is a bundle already", param_hint="--to")
    if to and to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"--to must name a new or empty folder, and {to} is not one")
    client = connect() if is_run_id(subject) else None
    with TemporaryDirectory(prefix="flash-") as scratch, console.status("fetching the run's files") as status:
        bundle = fetch_bundle(client, subject, to or Path(scratch, "bundle")) if client else AuditBundle(Path(subject))
        folder = model or find_model(bundle, client if weights or with_model else None, Path(scratch))
        if with_model:
            add_model(bundle, folder)
        status.update("auditing")
        weigh = partial(runner.in_subprocess, trusts=trust_remote_code)
        report = runner.audit(bundle, folder, weigh if weights else lambda *_: runner.weights_unchecked("--no-weights"))
    console.result(report, json, show_audit)
    if to:
        console.note(f"Wrote the bundle. Audit it anywhere with: flash runs audit {to.resolve()}", "dim")
    if not report.ok or (strict and not report.complete):
        raise typer.Exit(1)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Up to 8 runs.")],
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="What to draw. Default: the first run's loss, reward or kl.")
    ] = None,
    json: Json = False,
) -> None:
    """Put runs side by side: their results, what sets their specs apart, and one metric on one chart."""
    from flash.cli.output.comparison import show_comparison
    from flash.results.comparison import MOST_RUNS

    runs = list(dict.fromkeys(runs))
    if len(runs) > MOST_RUNS:
        raise InputError(f"at most {MOST_RUNS} runs fit on one chart, and these are {len(runs)}")
    client = connect()
    found = [client.run(run) for run in runs]
    measured = [client.curves(run, CHART_POINTS).curves for run in runs]
    names = sorted({name for curves in measured for name in curves})
    if metric and metric not in names:
        raise InputError(f"--metric: these runs have no `{metric}`; they have {', '.join(names) or 'taken no step'}")
    metric = metric or objective_of(found[0].algorithm) or "loss"
    curves = [one.get(metric) for one in measured]
    comparison = client.compare(*runs)
    if json:
        console.print_json({"runs": found, **comparison.model_dump(), "metric": metric, "curves": curves})
    else:
        show_comparison(found, comparison, metric, curves)
