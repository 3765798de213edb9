"""`flash runs samples`."""

from enum import StrEnum
from typing import Annotated

import typer

from flash.cli.options import Json, RunId


class Change(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    SAME = "same"
    UNSCORED = "unscored"
    UNFINISHED = "unfinished"
    CRASHED = "crashed"
    ALL = "all"


def samples(
    run: RunId,
    step: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Which step. Default: the last that a checkpoint has stored.")
    ] = None,
    group: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only this group of the step, from 1.")] = None,
    cases: Annotated[
        Change | None, typer.Option(help="Show the verdict's held-out cases instead, the largest change first.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="How many to print; 0 is all. --json has all.")] = 8,
    json: Json = False,
) -> None:
    """Show the episodes of a GRPO or OPD step, group by group, or the held-out cases that got better or worse."""
    from flash.cli.connection import connect
    from flash.cli.output.samples import show_cases, show_step

    if cases and (step or group):
        raise typer.BadParameter("held-out cases belong to no --step or --group", param_hint="--cases")
    if cases:
        show_cases(connect(), run, cases, limit, json)
    else:
        show_step(connect(), run, step, group, limit, json)
