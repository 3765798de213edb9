"""Follows a run to its end, and applies `--require-gain` to its verdict."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from flash.cli.options import flags
from flash.cli.output import console
from flash.cli.output.progress import RunBar
from flash.cli.output.runs import show_run
from flash.client import Client
from flash.core.errors import FlashError, InputError, UnavailableError
from flash.core.states import RunState
from flash.core.wire import LogLine, Run
from flash.core.wording import duration
from flash.results.run_verdicts import every_caveat, why_no_verdict

NEAR_POLL_SECONDS = 0.3
FAR_POLL_SECONDS = 2
# Long enough for a server to be upgraded, or for its database to fail over.
PATIENCE_SECONDS = 300


def watch(
    client: Client,
    run: Run,
    json: bool,
    follow: bool,
    offset: int = 0,
    min_gain: float | None = None,
    as_json: Callable[[Run], Any] | None = None,
) -> None:
    """Report on `run`, after following it to its end if asked.

    `offset` skips log lines that are old news, and `min_gain` is the gain that it must clear.
    """
    if follow:
        run = follow_run(client, run.id, offset)
    if json and as_json:
        console.print_json(as_json(run))
    else:
        console.result(run, json, show_run)
    if min_gain is not None:
        console.note(require_gain(run, min_gain), "green")
    if follow and run.state is not RunState.DONE:
        raise typer.Exit(1)


def follow_run(
    client: Client, run_id: str, offset: int = 0, on_poll: Callable[[Run], None] | None = None, way_back: str = ""
) -> Run:
    """Shows its log and its progress, and returns it once it has ended."""
    with following(client, run_id, way_back or f"flash runs status {run_id} -f"), RunBar() as live:
        while True:
            run = client.run(run_id)
            lines, offset = client.log(run_id, offset)
            for line in lines:
                show_line(line)
            if on_poll:
                on_poll(run)
            if run.is_settled:
                return run
            live.show(run)
            pause(client)


def log_lines(client: Client, run_id: str, follow: bool) -> Iterable[LogLine]:
    """Those so far, or with `follow` all of them, until the run has ended."""
    if not follow:
        return client.log(run_id)[0]
    return (LogLine(time=event.time, **event.data) for event in client.events(run_id) if event.kind == "log")


def pause(client: Client) -> None:
    """A shared server has many followers, and a rate limit for each key."""
    time.sleep(NEAR_POLL_SECONDS if client.is_nearby else FAR_POLL_SECONDS)


@contextmanager
def following(client: Client, run_id: str, way_back: str) -> Iterator[None]:
    """Neither Ctrl-C nor a server that is away ends the run, and the user is told so."""
    client.patience = PATIENCE_SECONDS
    client.on_outage = lambda error: console.warn(f"{error}. Trying for up to {duration(PATIENCE_SECONDS)}")
    try:
        yield
    except UnavailableError as error:
        raise UnavailableError(f"{error}\n{run_id} was not cancelled. Come back with: {way_back}") from error
    except KeyboardInterrupt:
        console.note(f"\nDetached. {run_id} keeps running.")
        console.note(f"  Come back:  {way_back}\n  Stop it:    flash runs cancel {run_id}")
        raise typer.Exit(130) from None


def show_line(line: LogLine) -> None:
    """A line of the log. Details are shown only with --verbose."""
    if line.level == "warning":
        console.warn(line.text)
    elif line.level == "info" or flags.verbose:
        console.note(line.text, "dim")


def require_cases(eval_examples: int | None) -> None:
    """Refuses `--require-gain` for a run that holds nothing out."""
    if eval_examples == 0:
        raise InputError("--require-gain needs a verdict, and train.eval_examples = 0 turns that off")


def require_gain(run: Run, min_gain: float) -> str:
    """Judged by the interval's lower bound, so that luck on a few cases cannot pass. Returns what to tell."""
    verdict = run.verdict
    if run.state is not RunState.DONE or not verdict:
        cause = "ended without a verdict" if run.state is RunState.DONE else f"has no verdict: it is {run.state}"
        reason = why_no_verdict(run)
        raise FlashError(f"--require-gain: {run.id} {cause}" + (f": {reason}" if reason else ""))
    bound = f"the lower bound of the gain in {verdict.metric}, {verdict.low:+.4g},"
    caveats = "".join(f"\n  - {caveat}" for caveat in every_caveat(verdict))
    if not verdict.low > min_gain:
        raise FlashError(f"--require-gain: {bound} is not above {min_gain:g}{caveats}")
    if verdict.regressions:
        fault = f"is above {min_gain:g}, but it is not enough: {verdict.label}"
        raise FlashError(f"--require-gain: {bound} {fault}{caveats}")
    return f"Passed: {bound} is above {min_gain:g}.{caveats}"
