"""`flash runs`."""

from typing import Annotated

import typer

from flash.cli.commands.runs.audit import audit
from flash.cli.commands.runs.compare import compare
from flash.cli.commands.runs.samples import samples
from flash.cli.options import Background, Follow, Json, RequireGain, RunId, Yes, confirm_deleting, group
from flash.core.errors import ConflictError
from flash.core.reward_parts import CURVE_PREFIX
from flash.core.states import RunState

app = group("List, watch, compare, cancel, resume and delete runs.")

TABLE_ROWS = 50

_METRIC_HEADINGS = {
    "step": "step",
    "loss": "loss",
    "reward": "reward",
    "kl": "kl",
    "held_out": "held out",
    "entropy": "entropy",
    "aligned": "aligned",
    "turns": "turns",
    "grad_norm": "grad",
    "sampler_gap": "gap",
    "groups_without_signal": "no signal",
    "reward_failures": "unscored",
    "reward_crashes": "crashed",
    "tool_errors": "tool errors",
    "cut_off": "cut off",
    "tokens_per_second": "tokens/s",
}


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
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.cli.output.summary import steps_of

    most = (TABLE_ROWS if limit is None and not json else limit) or None
    found = connect().runs(project, state, most and most + 1)  # One more tells whether there are more.
    runs = found[:most]
    if json:
        console.print_json(runs)
    elif not runs:
        console.say("No run matches." if project or state else "No runs yet. Start one with `flash train SPEC`.")
    else:
        rows = [
            [
                *(run.id, run.state, run.algorithm, run.model.rpartition("/")[2][:21], steps_of(run)),
                run.verdict.label if run.verdict else "-",
                f"{run.created_at.astimezone():%b %d %H:%M}",
            ]
            for run in runs
        ]
        console.print_table(["run", "state", "algo", "model", "step", "verdict", "submitted"], rows)
        if len(found) > len(runs):
            console.note(f"Only the newest {len(runs):,} shown; --limit 0 shows all.", "dim")


@app.command()
def status(run: RunId, follow: Follow = False, require_gain: RequireGain = None, json: Json = False) -> None:
    """Show a run's state and verdict."""
    from flash.cli.connection import connect
    from flash.cli.follow import watch
    from flash.cli.gain_gate import require_cases

    current = (client := connect()).run(run)
    if require_gain is not None:
        require_cases(current.spec.get("train", {}).get("eval_examples"))
    watch(client, current, json, follow, bar=require_gain)


@app.command()
def log(run: RunId, follow: Follow = False, json: Json = False) -> None:
    """Print a run's log."""
    from contextlib import nullcontext

    from flash.cli.connection import connect
    from flash.cli.follow import follow_log, following
    from flash.cli.output import console

    client, everything = connect(), []
    client.run(run)  # A wrong id or URL is told at once, not waited out.
    with following(client, run, f"flash runs log {run} -f") if follow else nullcontext():
        for line in follow_log(client, run) if follow else client.log(run)[0]:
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
    from flash.cli.connection import connect
    from flash.cli.output import console

    client = connect()
    steps = client.metrics(run)
    if json:
        console.print_json(steps)
    elif not steps:
        console.say(f"{run} has taken no step.")
    else:
        best = client.run(run).best
        if best and best.start is not None:
            console.note(f"`held out` is the {best.name}. Step 0 is before training.", "dim")
            steps = [{"step": 0, "held_out": best.start}, *steps]
        measured = dict.fromkeys(name for step in steps for name, value in step.items() if value is not None)
        names = [name for name in _METRIC_HEADINGS if name in measured]
        names += [name for name in measured if name.startswith(CURVE_PREFIX)]
        rows = [[console.number(step.get(name), digits=3) for name in names] for step in steps]
        console.print_table([_METRIC_HEADINGS.get(name, name) for name in names], rows)


@app.command()
def checkpoint(run: RunId, json: Json = False) -> None:
    """List a run's checkpoints."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    saved = connect().checkpoints(run)
    if json:
        console.print_json(saved)
    elif not saved:
        console.say(f"{run} has no checkpoint.")
    else:
        rows = [
            [
                one.id,
                f"{one.created_at.astimezone():%b %d %H:%M:%S}",
                " ".join(["final"] * one.final + ["best"] * one.best),
            ]
            for one in saved
        ]
        console.print_table(["checkpoint", "saved", ""], rows)


@app.command()
def cancel(run: RunId, json: Json = False) -> None:
    """Stop a run. It saves the step that it is on, and can be resumed."""
    from flash.cli.connection import connect
    from flash.cli.follow import pause, watch
    from flash.cli.output import console

    client = connect()
    current = client.cancel(run)
    with console.err.status("waiting for the worker to save and stop"):
        while current.state.ended and not current.is_settled:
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
    """Go on with a cancelled or failed run from its latest checkpoint. Its caps count from zero again."""
    from pydantic import ValidationError

    from flash.cli.connection import connect
    from flash.cli.follow import show_line, watch
    from flash.common.settings import load_settings
    from flash.core.errors import InputError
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
    from flash.cli.connection import connect
    from flash.cli.output import console

    current = (client := connect()).run(run)
    if not current.state.ended:
        raise ConflictError(f"{run} is still {current.state}; cancel it first, with `flash runs cancel {run}`")
    confirm_deleting(f"{run} ({current.state}, {current.algorithm} on {current.model}) and its checkpoints", yes)
    client.delete(run)
    if json:
        console.print_json({"id": run, "deleted": True})
    else:
        console.say(f"Deleted {run}. What it cost stays in `flash usage`.")


app.command()(samples)
app.command()(audit)
app.command()(compare)
