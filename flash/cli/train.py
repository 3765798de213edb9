"""`flash train`."""

from pathlib import Path
from typing import Annotated

import typer

from flash.cli.options import Background, Json


def train(
    spec_file: Annotated[Path, typer.Argument(metavar="SPEC", help="The run's TOML file.")],
    config: Annotated[
        list[Path] | None, typer.Option("--config", metavar="FILE", help="Merge another TOML file over the spec.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.epochs=3.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and show the data; train nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Train even if the checks say that it cannot work.")] = False,
    background: Background = False,
    json: Json = False,
) -> None:
    """Train an adapter from a spec, and follow the run to its verdict."""
    from tempfile import TemporaryDirectory

    from flash.cli import console
    from flash.core.specfile import load_spec
    from flash.core.workspace import Workspace

    spec = load_spec(spec_file, config or [], overrides or [])

    from flash.cli.dry_run import show_dry_run
    from flash.cli.embedded import choose_device, connect
    from flash.cli.follow import watch
    from flash.cli.inputs import submit
    from flash.cli.preflight import check

    with TemporaryDirectory(prefix="flash-") as folder:
        workspace = Workspace(Path(folder))
        with console.err.status("checking the spec and its data"):
            checked = check(spec, workspace, spec_file.parent, force)
        for note in checked.notes:
            console.note(note, "dim")
        for warning in checked.warnings:
            console.warn(warning)
        if dry_run:
            show_dry_run(checked, json)
            return
        client = connect(to_train=True)
        run = submit(client, checked.spec, workspace, choose_device())
    console.note(f"Submitted {run.id}: {spec.algorithm} on {spec.model}")
    if background:  # Otherwise the run's own log brings them.
        for warning in checked.data.warnings:
            console.warn(warning)
    watch(client, run, json, follow=not background)
