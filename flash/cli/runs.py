"""`flash runs`."""

import time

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
    import typer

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
def resume(run: RunId, background: Background = False, json: Json = False) -> None:
    """Go on with a cancelled or failed run from its latest checkpoint."""
    from flash.cli.embedded import connect
    from flash.cli.follow import watch

    client = connect(to_train=True)
    _, offset = client.log(run)
    watch(client, client.resume(run), json, follow=not background, offset=offset)


app.command()(samples)
