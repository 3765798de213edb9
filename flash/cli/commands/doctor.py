"""`flash doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from flash.cli.options import Json

_STYLES = {"ok": "green", "off": "dim", "warning": "yellow", "failed": "bold red"}


def doctor(
    spec_file: Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="Also check what this run needs.")] = None,
    json: Json = False,
) -> None:
    """Check this machine, the server and its providers. It rents nothing."""
    from flash.cli.commands.doctor_checks import check_up
    from flash.cli.output import console
    from flash.core.wording import counted

    with console.err.status("checking"):
        checkup = check_up(spec_file)
    if json:
        console.print_json(checkup)
    else:
        width = max(len(check.subject) for check in checkup.checks)
        for check in checkup.checks:
            words = "; ".join(filter(None, [check.detail.rstrip("."), check.advice]))
            line = f"{check.subject:{width}}  {words}".replace("\n", "\n" + " " * (width + 11))
            console.out.print(console.text(f"{check.status:9}", _STYLES[check.status]).append(console.text(line)))
        failed = sum(check.status == "failed" for check in checkup.checks)
        console.say(f"\n{counted(failed, 'check')} failed." if failed else "\nNo check failed.")
    raise typer.Exit(0 if checkup.ok else 1)
