"""`flash runs audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flash.cli.options import Json

if TYPE_CHECKING:
    from flash.audit.findings import AuditReport

_STYLES = {"passed": "green", "failed": "bold red", "unchecked": "yellow"}


def audit(
    subject: Annotated[str, typer.Argument(metavar="RUN", help="A run, or the folder of a bundle.")],
    to: Annotated[Path | None, typer.Option("--to", metavar="DIR", help="Keep the run's bundle there.")] = None,
    with_model: Annotated[bool, typer.Option("--with-model", help="Put the base model into the bundle too.")] = False,
    model: Annotated[
        Path | None, typer.Option(metavar="DIR", exists=True, file_okay=False, help="A copy of the base model.")
    ] = None,
    weights: Annotated[bool, typer.Option(help="Load the model, to rebuild weights and score samples.")] = True,
    strict: Annotated[bool, typer.Option("--strict", help="Also exit with 1 if anything is unchecked.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code here, to load it.")
    ] = False,
    json: Json = False,
) -> None:
    """Check that a run trained what it says, from its record. A bundle needs no server and no network."""
    from functools import partial
    from tempfile import TemporaryDirectory

    from flash.audit import runner
    from flash.audit.bundle import AuditBundle
    from flash.audit.download import add_model, fetch_bundle, find_model
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.core.errors import InputError, NotFoundError
    from flash.core.ids import is_run_id

    if with_model and not to:
        raise typer.BadParameter("it goes with --to", param_hint="--with-model")
    if not is_run_id(subject) and not Path(subject).is_dir():
        raise NotFoundError(f"`{subject}` is neither a run's id nor a folder; `flash runs list` shows the ids")
    if to and not is_run_id(subject):
        raise typer.BadParameter(f"{subject} is a bundle already", param_hint="--to")
    if to and to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"--to must name a new or empty folder, and {to} is not one")
    client = connect() if is_run_id(subject) else None
    with TemporaryDirectory(prefix="flash-") as scratch, console.err.status("fetching the run's files") as status:
        bundle = fetch_bundle(client, subject, to or Path(scratch, "bundle")) if client else AuditBundle(Path(subject))
        folder = model or find_model(bundle, client if weights or with_model else None, Path(scratch))
        if with_model:
            add_model(bundle, folder)
        status.update("auditing")
        weigh = partial(runner.in_subprocess, trusts=trust_remote_code)
        report = runner.audit(bundle, folder, weigh if weights else lambda *_: runner.not_weighed("--no-weights"))
    console.print_json(report) if json else _show(report)
    if to:
        console.note(f"Wrote the bundle. Audit it anywhere with: flash runs audit {to.resolve()}", "dim")
    if not report.ok or (strict and not report.complete):
        raise typer.Exit(1)


def _show(report: "AuditReport") -> None:
    from flash.cli.output import console

    for one in report.checks:
        console.out.print(
            console.text(f"{one.status:<10}", _STYLES[one.status]) + console.text(f"{one.name:<12} {one.detail}")
        )
    failed, left = ([*{x.name: 0 for x in report.checks if x.status == status}] for status in ("failed", "unchecked"))
    if failed:
        console.say(f"\n{report.run} failed its audit: {', '.join(failed)}.", "bold red")
    else:
        rest = f", but not all could be checked: {', '.join(left)}" if left else ""
        console.say(f"\n{report.run} passed its audit{rest}.", "bold yellow" if left else "bold green")
