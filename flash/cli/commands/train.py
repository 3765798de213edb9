"""`flash train`."""

from pathlib import Path
from typing import Annotated

import typer

from flash.cli.options import Background, Json, RequireGain


def train(
    spec_file: Annotated[Path, typer.Argument(metavar="SPEC", help="The run's TOML file.")],
    config: Annotated[
        list[Path] | None, typer.Option("--config", metavar="FILE", help="Merge another TOML file over the spec.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.epochs=3.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option("--gpus", metavar="N", min=1, max=8, help="Use at most this many GPUs.")
    ] = None,
    cost: Annotated[bool, typer.Option("--cost", help="Show the price and the time; train nothing.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and show the data; train nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Train even if the checks say that it cannot work.")] = False,
    require_gain: RequireGain = None,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Submitted again with this key, it is the first run.")
    ] = None,
    background: Background = False,
    json: Json = False,
) -> None:
    """Train an adapter from a spec, and follow the run to its verdict."""
    from tempfile import TemporaryDirectory

    from flash.cli.gain_gate import require_cases
    from flash.cli.output import console
    from flash.client.submission import checked_idempotency_key
    from flash.common.settings import load_settings
    from flash.common.workspace import Workspace
    from flash.core.errors import InputError
    from flash.core.machines import LOCAL_PROVIDERS
    from flash.spec.loading import load_spec

    if cost and dry_run:
        raise typer.BadParameter("use either --cost or --dry-run")
    if require_gain is not None and (cost or dry_run or background):
        other = "--cost" if cost else "--dry-run" if dry_run else "--background"
        advice = "; use it on `flash runs status RUN -f`" * (other == "--background")
        raise typer.BadParameter(f"--require-gain needs a verdict, and {other} does not wait for one{advice}")
    if idempotency_key is not None:
        checked_idempotency_key(idempotency_key)
    spec = load_spec(spec_file, config or [], [*(overrides or []), *([f"gpu.count={gpus}"] if gpus else [])])
    if require_gain is not None:
        require_cases(spec.train.eval_examples)

    from flash.cli.preflight.cost import quote_spec, show_cloud_price, show_quote

    with TemporaryDirectory(prefix="flash-") as folder:
        workspace = Workspace(Path(folder))
        if cost:
            with console.err.status("counting rows and tokens"):
                quote = quote_spec(spec, workspace, spec_file.parent)
            show_quote(quote, spec, json)
            return

        from flash.cli.connection import choose_device, connect
        from flash.cli.follow import watch
        from flash.cli.output.upload import show_notice, upload_progress
        from flash.cli.preflight.dry_run import show_dry_run
        from flash.cli.preflight.run import check

        with console.err.status("checking the spec and its data"):
            checked = check(spec, workspace, spec_file.parent, force)
        for note in checked.notes:
            console.note(note, "dim")
        for warning in checked.warnings:
            console.warn(warning)
        if require_gain is not None and len(checked.data.cases) < 2:
            raise InputError("--require-gain needs a verdict, and this data leaves fewer than two cases to hold out")
        caps = show_cloud_price(checked.spec, checked.profile)
        if dry_run:
            show_dry_run(checked, caps, json)
            return
        here = not LOCAL_PROVIDERS.isdisjoint(spec.gpu.named_providers or load_settings().default_providers)
        client = connect(to_train=here, fresh=True)
        with upload_progress() as progress:
            run = client.submit(
                checked.spec,
                workspace.package,
                choose_device(),
                workspace.read_secrets(),
                checked.profile,
                idempotency_key=idempotency_key,
                progress=progress,
                code=workspace.code,
                spec_folder=spec_file.parent,
                notify=show_notice,
            )
    again = " earlier, with this idempotency key" * bool(run.repeated and idempotency_key)
    console.note(f"Submitted {run.id}{again}: {spec.algorithm} on {spec.model}")
    if background:  # Otherwise the run's own log brings them.
        for warning in checked.data.warnings:
            console.warn(warning)
    watch(client, run, json, follow=not background, bar=require_gain)
