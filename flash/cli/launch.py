"""What `flash train` and `flash sweep` do with a spec: quote it, check it, and submit it."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import typer

from flash.cli.connection import choose_device, connect_for
from flash.cli.follow import require_cases
from flash.cli.output import console
from flash.cli.output.runs import subject_of
from flash.cli.output.sweep import show_grid
from flash.client import Client
from flash.client.login import shared_url
from flash.client.submission import checked_idempotency_key
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.errors import InputError
from flash.core.machines import only_local
from flash.core.quote import Caps
from flash.core.wire import Run
from flash.spec.loading import load_spec
from flash.spec.schema import RunSpec
from flash.spec.sweep import SweepSpec

if TYPE_CHECKING:
    from flash.cli.preflight.run import CheckedRun


@dataclass(frozen=True)
class LaunchOptions:
    """The options of both commands. It refuses those that do not go together."""

    cost: bool
    dry_run: bool
    force: bool
    require_gain: float | None
    idempotency_key: str | None
    background: bool
    json: bool

    def __post_init__(self) -> None:
        if self.cost and self.dry_run:
            raise typer.BadParameter("use either --cost or --dry-run")
        if self.require_gain is not None and (self.cost or self.dry_run or self.background):
            other = "--cost" if self.cost else "--dry-run" if self.dry_run else "--background"
            advice = "; use it on `flash runs status RUN -f`" if other == "--background" else ""
            raise typer.BadParameter(f"--require-gain needs a verdict, and {other} does not wait for one{advice}")
        if self.idempotency_key is not None:
            checked_idempotency_key(self.idempotency_key)


def read_spec(file: Path, config: list[Path] | None, overrides: list[str] | None, gpus: int | None) -> RunSpec:
    """With `--config`, `--set` and `--gpus` applied."""
    return load_spec(file, config or [], [*(overrides or []), *([f"gpu.count={gpus}"] if gpus else [])])


def submit(spec: RunSpec, spec_folder: Path, options: LaunchOptions) -> tuple[Client, Run] | None:
    """The job and its server. None with `--cost` or `--dry-run`, whose answer has then been printed."""
    if options.require_gain is not None:
        require_cases(spec.train.eval_examples)

    from flash.cli.output.quote import show_quote
    from flash.cli.preflight.cost import quote_spec, show_cloud_price

    with TemporaryDirectory(prefix="flash-") as folder:
        workspace = Workspace(Path(folder))
        if options.cost:
            with console.status("counting rows and tokens"):
                quote = quote_spec(spec, workspace, spec_folder)
            show_quote(quote, spec, options.json)
            return None

        from flash.cli.output.progress import show_notice, upload_progress
        from flash.cli.preflight.run import check_run
        from flash.data.uploaded_rows import pack_rows

        with console.status("checking the spec and its data"):
            checked = check_run(spec.run_spec, workspace, spec_folder, options.force)
        job = spec.with_run(checked.spec)
        for note in checked.notes:
            console.note(note, "dim")
        console.warn(*checked.warnings)
        if options.require_gain is not None and len(checked.data.cases) < 2:
            raise InputError("--require-gain needs a verdict, and this data leaves fewer than two cases to hold out")
        caps = show_cloud_price(job, checked.profile)
        if options.dry_run:
            _show_dry_run(job, checked, caps, options.json)
            return None
        providers = spec.gpu.named_providers or load_settings().default_providers
        client = connect_for(providers)
        rows = None
        if shared_url() or not only_local(providers):  # The embedded server's own trainers read the CLI's cache.
            with console.status("packing the tokenized rows"):
                rows = pack_rows(checked.data, spec.run_spec, checked.renderer, workspace)
        with upload_progress() as progress:
            run = client.submit(
                job,
                package=workspace.package,
                device=choose_device(),
                secrets=workspace.read_secrets(),
                profile=checked.profile,
                idempotency_key=options.idempotency_key,
                progress=progress,
                code=workspace.code,
                rows=rows,
                spec_folder=spec_folder,
                notify=show_notice,
            )
    again = " earlier, with this idempotency key" if run.repeated and options.idempotency_key else ""
    console.note(f"Submitted {run.id}{again}: {subject_of(run)}")
    if options.background:  # Otherwise the run's own log brings them.
        console.warn(*checked.data.warnings)
    return client, run


def _show_dry_run(job: RunSpec, checked: "CheckedRun", caps: Caps | None, json: bool) -> None:
    from flash.cli.output.dry_run import dry_run_as_json, show_dry_run

    console.warn(*checked.data.warnings)
    if json:
        told = {"warnings": checked.warnings + checked.data.warnings, "notes": checked.notes, "caps": caps}
        counts = dry_run_as_json(checked.data, checked.renderer)
        if isinstance(job, SweepSpec):
            counts["trials"] = [{"values": values} for values in job.points]
        return console.print_json({"state": "dry_run", **counts, **told, "spec": job.to_tables()})
    show_dry_run(checked.spec, checked.data, checked.renderer)
    if isinstance(job, SweepSpec):
        show_grid(job)
