"""`flash sweep`."""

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


def sweep(
    spec_file: Annotated[Path, typer.Argument(metavar="SPEC", help="The TOML file of the run to vary.")],
    over: Annotated[
        list[str],
        typer.Option(
            metavar="KEY=A,B,...", help="Try these values, as in train.learning_rate=1e-4,3e-4. Repeat it for a grid."
        ),
    ],
    config: Config = None,
    overrides: Overrides = None,
    gpus: Gpus = None,
    cost: Cost = False,
    dry_run: DryRun = False,
    force: Force = False,
    require_gain: RequireGain = None,
    idempotency_key: IdempotencyKey = None,
    background: Background = False,
    cancel_on_exit: CancelOnExit = False,
    json: Json = False,
) -> None:
    """Try a grid of hyperparameters on one machine, stop the losers early, and give the winner a verdict."""
    from flash.cli.follow import watch
    from flash.cli.launch import LaunchOptions, read_spec, submit
    from flash.cli.output.sweep import sweep_as_json
    from flash.spec.loading import parse_grid
    from flash.spec.sweep import SweepSpec

    options = LaunchOptions(cost, dry_run, force, require_gain, idempotency_key, background, json, cancel_on_exit)
    spec = SweepSpec.of(read_spec(spec_file, config, overrides, gpus), parse_grid(over))
    if submitted := submit(spec, spec_file.parent, options):
        watch(
            *submitted,
            json,
            follow=not background,
            min_gain=require_gain,
            cancel_on_exit=cancel_on_exit,
            as_json=sweep_as_json,
        )
