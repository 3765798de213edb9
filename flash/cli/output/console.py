"""The terminal. Text from users and models is never read as markup or as control codes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def text(value: object, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", str(value)), style)


def say(value: object = "", style: str = "") -> None:
    out.print(text(value, style))


def note(value: object, style: str = "") -> None:
    err.print(text(value, style))


def warn(message: str) -> None:
    err.print(text("warning: ", "yellow") + text(message))


def error(message: str) -> None:
    err.print(text("error: ", "bold red") + text(message))


def print_json(value: Any) -> None:
    print(to_json(value, indent=2, ensure_ascii=True).decode())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(text(heading), no_wrap=True)
    for row in rows:
        table.add_row(*map(text, row))
    # Never squeezed to fit: an id or a number that is cut in two cannot be copied or read.
    Console(width=10_000).print(table)


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{digits}g}"


def named_numbers(values: Mapping[str, float | None]) -> str:
    """As in `format 1, length -0.25`."""
    return ", ".join(f"{name} {number(value)}" for name, value in values.items())
