"""Live progress: of an upload, and of a run with its loss or reward and the time left."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.markup import escape
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from flash.cli.output import console
from flash.cli.output.runs import headline_metrics
from flash.common.archive import size_text
from flash.core.states import RunState
from flash.core.wire import Run

# Without a terminal there is no bar; a plain line is printed this often instead.
PLAIN_SECONDS = 10
NOTABLE_BYTES = 16 * 2**20


def show_notice(level: str, text: str) -> None:
    """A submission's `Notify`."""
    if level == "warning":
        console.warn(text)
    else:
        console.note(text)


@contextmanager
def upload_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Gives the `progress` callback of `Client.submit`."""
    shown_at: dict[str, float] = {}

    def show(name: str, sent: int, size: int) -> None:
        if name == "config.json" and name not in shown_at:  # Every model has one.
            shown_at[name] = time.monotonic()
            console.note("The run's machine cannot see the model's folder; uploading what the server lacks of it")
        line = f"Uploading {name}: {size_text(sent)} of {size_text(size)}"
        status.update(console.text(line if sent < size else "submitting"))
        is_due = name not in shown_at or time.monotonic() - shown_at[name] > PLAIN_SECONDS
        if not console.terminal(stderr=True).is_interactive and sent < size and size > NOTABLE_BYTES and is_due:
            shown_at[name] = time.monotonic()
            console.note(line)

    with console.status("submitting") as status:
        yield show


class RunBar(Progress):
    """A bar for the phase that a run is in."""

    def __init__(self) -> None:
        columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(24), TextColumn("{task.fields[detail]}")
        err = console.terminal(stderr=True)
        live = err.is_interactive
        super().__init__(*columns, console=err, transient=True, disable=not live, speed_estimate_period=900)
        self._phase: tuple[int, str] | None = None
        self._task = TaskID(-1)
        self._printed_at = 0.0
        self._printed = ""

    def show(self, run: Run) -> None:
        before_progress = "waiting for a machine" if run.state is RunState.QUEUED else "starting"
        name = run.progress.phase if run.progress else before_progress
        done = run.progress.done if run.progress else 0
        total = run.progress.total if run.progress else 0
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
