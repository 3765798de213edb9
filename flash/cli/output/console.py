"""The terminal. Text from users and models is never read as markup or as control codes.

rich is imported when something is first printed, so that every command may import this and `--help` stays quick.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from rich.console import Console
    from rich.status import Status
    from rich.text import Text

T = TypeVar("T")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@cache
def terminal(stderr: bool = False) -> "Console":
    """Standard output, which carries a command's result, or standard error, which carries all else."""
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


def text(value: object, style: str = "") -> "Text":
    """With its control characters escaped."""
    from rich.text import Text

    return Text(_CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", str(value)), style)


def say(value: object = "", style: str = "", end: str = "\n") -> None:
    """Prints to standard output."""
    terminal().print(text(value, style), end=end)


def labelled(label: str, label_style: str, value: object, style: str = "") -> None:
    """Prints a label and a value on one line of standard output. The label's style underlies the whole line."""
    terminal().print(text(label, label_style) + text(value, style))


def note(value: object, style: str = "", end: str = "\n") -> None:
    """Prints to standard error."""
    terminal(stderr=True).print(text(value, style), end=end)


def warn(*messages: str) -> None:
    """Prints each to standard error, as a warning."""
    for message in messages:
        terminal(stderr=True).print(text("warning: ", "yellow") + text(message))


def error(message: str) -> None:
    """Prints it to standard error, as an error."""
    terminal(stderr=True).print(text("error: ", "bold red") + text(message))


def status(message: str) -> "Status":
    """A spinner on standard error, for a `with` block."""
    return terminal(stderr=True).status(message)


def result(value: T, json: bool, show: Callable[[T], None] | str) -> None:
    """Prints a command's result as JSON, or else for a person: through a function, or as a sentence."""
    if json:
        print_json(value)
    elif isinstance(show, str):
        say(show)
    else:
        show(value)


def print_json(value: Any) -> None:
    """It may hold pydantic models, paths and dates."""
    from pydantic_core import to_json

    print(to_json(value, indent=2, ensure_ascii=True).decode())


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], if_empty: str | None = None) -> None:
    """Never squeezed to fit: an id or a number that is cut in two cannot be copied or read."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    if if_empty and not rows:
        return say(if_empty)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(text(heading), no_wrap=True)
    for row in rows:
        table.add_row(*map(text, row))
    Console(width=10_000).print(table)


def number(value: float | None, digits: int = 4) -> str:
    """To so many significant digits, but whole from 1,000 up."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{digits}g}"


def named_numbers(values: Mapping[str, float | None]) -> str:
    """As in `format 1, length -0.25`."""
    return ", ".join(f"{name} {number(value)}" for name, value in values.items())
