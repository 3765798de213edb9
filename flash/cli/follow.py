"""Watches a run: its messages, and a live bar with its loss or reward and the time left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import typer
from rich.markup import escape
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from flash.cli.gain_gate import require_gain
from flash.cli.options import flags
from flash.cli.output import console
from flash.cli.output.summary import headline_metrics, show_run
from flash.client import Client
from flash.core.errors import UnavailableError
from flash.core.states import RunState
from flash.core.wire import LogLine, Run
from flash.core.wording import duration

NEAR_POLL_SECONDS = 0.3
FAR_POLL_SECONDS = 2
# Long enough for a server to be upgraded, or for its database to fail over.
PATIENCE_SECONDS = 300
# Without a terminal there is no bar; a plain line is printed this often instead.
PLAIN_SECONDS = 10


def watch(client: Client, run: Run, json: bool, follow: bool, offset: int = 0, bar: float | None = None) -> None:
    """Report on `run`, after following it to its end if asked.

    `offset` skips log lines that are old news, and `bar` is the gain that it must clear.
    """
    if follow:
        with following(client, run.id, f"flash runs status {run.id} -f"), _Bar() as live:
            while True:
                run = client.run(run.id)
                lines, offset = client.log(run.id, offset)
                for line in lines:
                    show_line(line)
                if run.is_settled:
                    break
                live.show(run)
                pause(client)
    if json:
        console.print_json(run)
    else:
        show_run(run)
    if bar is not None:
        console.note(require_gain(run, bar), "green")
    if follow and run.state is not RunState.DONE:
        raise typer.Exit(1)


def follow_log(client: Client, run_id: str) -> Iterator[LogLine]:
    """All its lines, until it has ended."""
    return (LogLine(time=event.time, **event.data) for event in client.events(run_id) if event.kind == "log")


def pause(client: Client) -> None:
    """A shared server has many followers, and a limit on each key's requests."""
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
    if line.level == "warning":
        console.warn(line.text)
    elif line.level == "info" or flags.verbose:
        console.note(line.text, "dim")


class _Bar(Progress):
    def __init__(self) -> None:
        columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(24), TextColumn("{task.fields[detail]}")
        live = console.err.is_interactive
        super().__init__(*columns, console=console.err, transient=True, disable=not live, speed_estimate_period=900)
        self._phase: tuple[int, str] | None = None
        self._task = TaskID(-1)
        self._printed_at = 0.0
        self._printed = ""

    def show(self, run: Run) -> None:
        queued = run.state is RunState.QUEUED
        name = run.progress.phase if run.progress else "waiting for a machine" if queued else "starting"
        done, total = (run.progress.done, run.progress.total) if run.progress else (0, 0)
        if self._phase != (len(run.attempts), name):
            if self._phase:
                self.remove_task(self._task)
            self._phase = (len(run.attempts), name)
            self._printed_at = 0.0
            self._task = self.add_task(name, total=total or None, completed=done, detail="")
        self.update(self._task, completed=done)
        parts = [f"{done:,}/{total:,}"] if total else []
        if name == "training":
            parts += headline_metrics(run)
        if run.progress and run.progress.detail:
            parts.append(run.progress.detail)
        if run.waiting:
            parts.append(run.waiting.partition("\n")[0])
        if left := self.tasks[0].time_remaining:
            parts.append(f"{timedelta(seconds=round(left))} left")
        self.update(self._task, detail=escape(console.text("  ".join(parts)).plain))
        line = "  ".join([name, *parts])
        if self.disable and line != self._printed and time.time() - self._printed_at > PLAIN_SECONDS:
            self._printed_at = time.time()
            self._printed = line
            console.note(line)
