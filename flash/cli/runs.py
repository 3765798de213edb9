"""`flash runs`."""

import time
from typing import Annotated

import typer

from flash.cli.options import Background, Follow, Json, RunId, group
from flash.cli.samples import samples

app = group("List, watch, cancel and resume runs.")

_METRIC_HEADINGS = {
    "step": "step",
    "loss": "loss",
    "reward": "reward",
    "kl": "kl",
    "turns": "turns",
    "grad_norm": "grad",
    "sampler_gap": "gap",
    "groups_without_signal": "no signal",
    "reward_failures": "unscored",
    "tool_errors": "tool errors",
    "cut_off": "cut off",
    "tokens_per_second": "tokens/s",
}


@app.command("list")
def list_runs(json: Json = False) -> None:
    """List runs, newest first."""
    from flash.cli import console
    from flash.cli.embedded import connect
    from flash.cli.summary import steps_of

    runs = connect().runs()
    if json:
        console.print_json(runs)
    elif not runs:
        console.say("No runs yet. Start one with `flash train SPEC`.")
    else:
        rows = [
            [
                *(run.id, run.state, run.algorithm, run.model.rpartition("/")[2][:21], steps_of(run)),
                run.verdict.result if run.verdict else "-",
                f"{run.created_at.astimezone():%b %d %H:%M}",
            ]
            for run in runs
        ]
        console.print_table(["run", "state", "algo", "model", "step", "verdict", "submitted"], rows)


@app.command()
def status(run: RunId, follow: Follow = False, json: Json = False) -> None:
    """Show a run's state and verdict."""
    from flash.cli.embedded import connect
    from flash.cli.follow import watch

    client = connect()
    watch(client, client.run(run), json, follow)


@app.command()
def log(run: RunId, follow: Follow = False, json: Json = False) -> None:
    """Print a run's log."""
    from flash.cli import console
    from flash.cli.embedded import connect
    from flash.cli.follow import POLL_SECONDS, detachable

    client, everything, offset = connect(), [], 0
    with detachable(run, f"flash runs log {run} -f"):
        while True:
            current = client.run(run)
            lines, offset = client.log(run, offset)
            if json:
                everything += lines
            else:
                for line in lines:
                    warning = "warning: " if line.level == "warning" else ""
                    console.say(f"{line.time.astimezone():%H:%M:%S} {warning}{line.text}")
            if not follow or current.is_settled:
                break
            time.sleep(POLL_SECONDS)
    if json:
        console.print_json(everything)
    if follow and current.state != "done":
        raise typer.Exit(1)


@app.command()
def metrics(run: RunId, json: Json = False) -> None:
    """Show a run's loss, reward and speed, step by step."""
    from flash.cli import console
    from flash.cli.embedded import connect

    steps = connect().metrics(run)
    if json:
        console.print_json(steps)
    elif not steps:
        console.say(f"{run} has taken no step.")
    else:
        names = [name for name in _METRIC_HEADINGS if any(step.get(name) is not None for step in steps)]
        rows = [[console.number(step.get(name), digits=3) for name in names] for step in steps]
        console.print_table([_METRIC_HEADINGS[name] for name in names], rows)


@app.command()
def checkpoint(run: RunId, json: Json = False) -> None:
    """List a run's checkpoints."""
    from flash.cli import console
    from flash.cli.embedded import connect

    saved = connect().checkpoints(run)
    if json:
        console.print_json(saved)
    elif not saved:
        console.say(f"{run} has no checkpoint.")
    else:
        rows = [[one.id, f"{one.created_at.astimezone():%b %d %H:%M:%S}", "final" * one.final] for one in saved]
        console.print_table(["checkpoint", "saved", ""], rows)


@app.command()
def cancel(run: RunId, json: Json = False) -> None:
    """Stop a run. It saves the step that it is on, and can be resumed."""
    from flash.cli import console
    from flash.cli.embedded import connect
    from flash.cli.follow import POLL_SECONDS, watch

    client = connect()
    current = client.cancel(run)
    with console.err.status("waiting for the worker to save and stop"):
        while current.state.ended and not current.is_settled:
            time.sleep(POLL_SECONDS)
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

    from flash.cli.embedded import connect
    from flash.cli.follow import show_line, watch
    from flash.core.errors import InputError
    from flash.core.settings import load_settings
    from flash.core.spec import GpuSpec
    from flash.core.wire import Allowance

    try:
        allowance = Allowance(max_cost_usd=max_cost_usd, max_wall_seconds=max_wall_seconds)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"--{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}") from None
    named = GpuSpec.model_validate(connect().run(run).spec.get("gpu", {})).named_providers
    client = connect(to_train="local" in (named or load_settings().default_providers), fresh=True)
    _, offset = client.log(run)
    resumed = client.resume(run, allowance)
    lines, offset = client.log(run, offset)
    for line in lines:  # Also in the background: they name the allowance.
        show_line(line)
    watch(client, resumed, json, follow=not background, offset=offset)


app.command()(samples)
