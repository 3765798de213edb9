"""Shows how far a submission has got."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from flash.cli.output import console
from flash.client.session import Progress
from flash.common.archive import size_text

# Without a terminal, a file gets a line when it begins and then this often.
PLAIN_SECONDS = 10
NOTABLE_BYTES = 16 * 2**20


def show_notice(level: str, text: str) -> None:
    """A submission's `Notify`."""
    if level == "warning":
        console.warn(text)
    else:
        console.note(text)


@contextmanager
def upload_progress() -> Iterator[Progress]:
    shown_at: dict[str, float] = {}

    def show(name: str, sent: int, size: int) -> None:
        if name == "config.json" and name not in shown_at:  # Every model has one.
            shown_at[name] = time.monotonic()
            console.note("The run's machine cannot see the model's folder; uploading what the server lacks of it")
        line = f"Uploading {name}: {size_text(sent)} of {size_text(size)}"
        status.update(console.text(line if sent < size else "submitting"))
        is_due = name not in shown_at or time.monotonic() - shown_at[name] > PLAIN_SECONDS
        if not console.err.is_interactive and sent < size > NOTABLE_BYTES and is_due:
            shown_at[name] = time.monotonic()
            console.note(line)

    with console.err.status("submitting") as status:
        yield show
