"""Arguments and options that several commands take."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from flash.core.errors import FlashError


def finite(value: float | None) -> float | None:
    """Refuses `nan` and `inf`."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number")
    return value


Json = Annotated[bool, typer.Option("--json", help="Print one JSON value; all else goes to standard error.")]
CancelOnExit = Annotated[
    bool, typer.Option("--cancel-on-exit", help="Cancel the run if this command ends or goes silent before it.")
]
Background = Annotated[bool, typer.Option("--background", help="Return at once instead of following the run.")]
Config = Annotated[
    list[Path] | None, typer.Option("--config", metavar="FILE", help="Merge another TOML file over the spec.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.epochs=3.")
]
Gpus = Annotated[int | None, typer.Option("--gpus", metavar="N", min=1, max=8, help="Use at most this many GPUs.")]
Cost = Annotated[bool, typer.Option("--cost", help="Show the price and the time; train nothing.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and show the data; train nothing.")]
Force = Annotated[bool, typer.Option("--force", help="Train even if the checks say that it cannot work.")]
IdempotencyKey = Annotated[str | None, typer.Option(metavar="KEY", help="A repeat with this key starts no second run.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A deployment's name, or a RUN[/step-N] that is deployed.")
]
MaxTokens = Annotated[int, typer.Option(min=1, help="The most tokens in one answer.")]
Temperature = Annotated[float, typer.Option(min=0, callback=finite, help="0 is greedy.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code here to load it.")]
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
    """Asks in a terminal, and elsewhere requires --yes."""
    if not yes:
        if not sys.stdin.isatty():
            raise FlashError(f"this would delete {what}; add -y to confirm")
        typer.confirm(f"Delete {what}?", abort=True, err=True)


def group(description: str) -> typer.Typer:
    """A group of commands, with plain help: rich's costs more time to import than everything else together."""
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
