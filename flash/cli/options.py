"""Arguments and options that several commands take."""

from dataclasses import dataclass
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON value; all else goes to standard error.")]
Background = Annotated[bool, typer.Option("--background", help="Return at once instead of following the run.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep watching until the run ends.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, as `flash runs list` shows it.")]


@dataclass
class Flags:
    """The options that stand before the command."""

    debug: bool = False
    verbose: bool = False


flags = Flags()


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
