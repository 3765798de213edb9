"""`flash train`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from flash.cli.connection import choose_device, connect_for
from flash.cli.options import Background, Json, RequireGain
from flash.cli.output import console
from flash.core.errors import InputError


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
        str | None, typer.Option(metavar="KEY", help="A repeat with this key starts no second run.")
    ] = None,
    cancel_on_exit: Annotated[
        bool, typer.Option("--cancel-on-exit", help="Cancel the run if this command ends or goes silent before it.")
    ] = False,
    background: Background = False,
    json: Json = False,
) -> None:
    """Train an adapter from a spec, and follow the run to its verdict (held-out scores before and after)."""
    from flash.cli.follow import require_cases, watch
    from flash.client.login import shared_url
    from flash.client.submission import checked_idempotency_key
    from flash.common.settings import load_settings
    from flash.common.workspace import Workspace
    from flash.core.machines import only_local
    from flash.core.states import RunState
    from flash.spec.loading import load_spec

    if cost and dry_run:
        raise typer.BadParameter("use either --cost or --dry-run")
    if cancel_on_exit and background:
        raise typer.BadParameter("--cancel-on-exit needs to follow the run, and --background returns at once")
    if require_gain is not None and (cost or dry_run or background):
        other = "--cost" if cost else "--dry-run" if dry_run else "--background"
        advice = "; use it on `flash runs status RUN -f`" if other == "--background" else ""
        raise typer.BadParameter(f"--require-gain needs a verdict, and {other} does not wait for one{advice}")
    if idempotency_key is not None:
        checked_idempotency_key(idempotency_key)
    spec = load_spec(spec_file, config or [], [*(overrides or []), *([f"gpu.count={gpus}"] if gpus else [])])
    if require_gain is not None:
        require_cases(spec.train.eval_examples)

    from flash.cli.output.quote import show_quote
    from flash.cli.preflight.cost import quote_spec, show_cloud_price

    with TemporaryDirectory(prefix="flash-") as folder:
        workspace = Workspace(Path(folder))
        if cost:
            with console.status("counting rows and tokens"):
                quote = quote_spec(spec, workspace, spec_file.parent)
            return show_quote(quote, spec, json)

        from flash.cli.output.dry_run import dry_run_as_json, show_dry_run
        from flash.cli.output.progress import show_notice, upload_progress
        from flash.cli.preflight.renting import missing_for_renting, refuse
        from flash.cli.preflight.run import check_run
        from flash.data.uploaded_rows import pack_rows

        with console.status("checking the spec and its data"):
            missing = missing_for_renting(spec, spec_file.parent) if dry_run else []
            try:
                checked = check_run(spec, workspace, spec_file.parent, force)
            except InputError as error:
                refuse(missing, error)
                raise
        for note in checked.notes:
            console.note(note, "dim")
        console.warn(*checked.warnings)
        if require_gain is not None and len(checked.data.cases) < 2:
            raise InputError("--require-gain needs a verdict, and this data leaves fewer than two cases to hold out")
        caps = show_cloud_price(checked.spec, checked.profile)
        if dry_run:
            console.warn(*checked.data.warnings)
            if not json:
                show_dry_run(checked.spec, checked.data, checked.renderer)
                return refuse(missing)
            told = {"warnings": checked.warnings + checked.data.warnings, "notes": checked.notes, "caps": caps}
            counts = dry_run_as_json(checked.data, checked.renderer)
            tables = checked.spec.to_tables()
            console.print_json({"state": "dry_run", **counts, **told, "missing": missing, "spec": tables})
            return refuse(missing)
        providers = spec.gpu.named_providers or load_settings().default_providers
        client = connect_for(providers)
        rows = None
        if shared_url() or not only_local(providers):  # The embedded server's own trainers read the CLI's cache.
            with console.status("packing the tokenized rows"):
                rows = pack_rows(checked.data, spec, checked.renderer, workspace)
        with upload_progress() as progress:
            run = client.submit(
                checked.spec,
                package=workspace.package,
                device=choose_device(),
                secrets=workspace.read_secrets(),
                profile=checked.profile,
                idempotency_key=idempotency_key,
                lease=cancel_on_exit,
                progress=progress,
                code=workspace.code,
                rows=rows,
                spec_folder=spec_file.parent,
                notify=show_notice,
            )
    again = " earlier, with this idempotency key" if run.repeated and idempotency_key else ""
    console.note(f"Submitted {run.id}{again}: {spec.algorithm} on {spec.model}")
    if background:  # Otherwise the run's own log brings them.
        console.warn(*checked.data.warnings)
    if cancel_on_exit and run.repeated and run.state is RunState.CANCELLED:  # A cancelled CI job is run again.
        client.resume(run.id, lease=True)
    watch(client, run, json, follow=not background, min_gain=require_gain, cancel_on_exit=cancel_on_exit)
