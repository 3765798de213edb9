"""`flash train`."""

from pathlib import Path
from typing import Annotated

import typer

from flash.cli.options import (
    Background,
    CancelOnExit,
    Config,
    Cost,
    DryRun,
    Force,
    Gpus,
    IdempotencyKey,
    Json,
    Overrides,
    RequireGain,
)


def train(
    spec_file: Annotated[Path, typer.Argument(metavar="SPEC", help="The run's TOML file.")],
    config: Config = None,
    overrides: Overrides = None,
    gpus: Gpus = None,
    cost: Cost = False,
    dry_run: DryRun = False,
    force: Force = False,
    require_gain: RequireGain = None,
    idempotency_key: IdempotencyKey = None,
    cancel_on_exit: CancelOnExit = False,
    background: Background = False,
    json: Json = False,
) -> None:
    """Train an adapter from a spec, and follow the run to its verdict (held-out scores before and after)."""
    from flash.cli.follow import watch
    from flash.cli.launch import LaunchOptions, read_spec, submit

    options = LaunchOptions(cost, dry_run, force, require_gain, idempotency_key, background, json, cancel_on_exit)
    if submitted := submit(read_spec(spec_file, config, overrides, gpus), spec_file.parent, options):
        watch(*submitted, json, follow=not background, min_gain=require_gain, cancel_on_exit=cancel_on_exit)
