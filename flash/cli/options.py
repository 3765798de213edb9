"""Arguments and options that several commands take."""

import math
import sys
from dataclasses import dataclass
from typing import Annotated

import typer

from flash.core.errors import FlashError


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number")
    return value


Json = Annotated[bool, typer.Option("--json", help="Print one JSON value; all else goes to standard error.")]
Background = Annotated[bool, typer.Option("--background", help="Return at once instead of following the run.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep watching until the run ends.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `flash runs list` shows it.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
RequireGain = Annotated[
    float | None,
    typer.Option(
        metavar="X", callback=finite, help="Exit 1 unless the gain's 95% interval is above X and no suite got worse."
    ),
]


@dataclass
class Flags:
    """The options that stand before the command."""

    debug: bool = False
    verbose: bool = False


flags = Flags()


def confirm_deleting(what: str, yes: bool) -> None:
    if not yes:
        if not sys.stdin.isatty():
            raise FlashError(f"this would delete {what}; add -y to confirm")
        typer.confirm(f"Delete {what}?", abort=True, err=True)


def group(description: str) -> typer.Typer:
    # Plain help: rich's costs more time to import than everything else together.
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
