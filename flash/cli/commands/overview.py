"""`flash dashboard`, `gpus`, `usage` and `doctor`."""

import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import typer

from flash.cli.connection import connect
from flash.cli.options import Json
from flash.cli.output import console
from flash.core.errors import InputError

Since = Annotated[
    str | None,
    typer.Option(metavar="DATE", help="Count from this date or time, as 2026-12-01. Without an offset it is in UTC."),
]


def dashboard(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Open this run's page.")] = None,
    link: Annotated[
        bool, typer.Option("--link", help="Open nothing; print a link that holds your key, as for another machine.")
    ] = False,
    json: Json = False,
) -> None:
    """Open the dashboard in a browser: runs, curves, rollouts, verdicts and deployments."""
    from flash.cli.browser import open_privately

    client = connect()
    place = f"/runs/{client.run(run).id}" if run else "/"
    client.me()  # A wrong key is told here, and not in the browser.
    page = f"{client.url}/dashboard/"
    # A fragment is sent to no server, so no log or proxy sees the key.
    with_key = f"{page}#{urlencode({'key': client.key, 'to': place})}"
    url = f"{page}#{place}" if run else page
    opened = not link and open_privately(with_key)
    if json:
        console.print_json({"url": with_key if link else url, "opened": opened})
    else:
        console.say(with_key if link else f"{'Opened' if opened else 'The dashboard is at'} {url}")
    if link:
        console.note("This link holds your key. Treat it as a password.", "dim")
    elif not opened:
        console.note("No browser opened it. For a link that signs you in: flash dashboard --link", "dim")
    if not opened and client.is_nearby:
        port = client.url.rpartition(":")[2]
        console.note(f"From another machine, first run: ssh -L {port}:127.0.0.1:{port} THIS_MACHINE", "dim")


def gpus(json: Json = False) -> None:
    """List the GPU types, with each cloud's list price and GPUs per machine."""
    from flash.cli.output.machines import show_gpu_types
    from flash.core.machines import CLOUDS
    from flash.plan.gpus import GPUS, listed_offers

    if not json:
        return show_gpu_types(list(GPUS.values()))
    keys = ("name", "memory_gib", "tflops", "bandwidth", "nvlink")
    fields = {"provider", "count", "hourly_usd"}
    offers = [offer for cloud in CLOUDS for offer in listed_offers(cloud)]
    described = []
    for gpu in GPUS.values():
        own = [offer.model_dump(include=fields) for offer in offers if offer.gpu == gpu.name]
        described.append({key: getattr(gpu, key) for key in keys} | {"offers": own})
    console.print_json(described)


def usage(since: Since = None, json: Json = False) -> None:
    """Show what machines have cost, this month and in all, and which are active now."""
    from flash.cli.output.machines import show_usage

    try:
        start = None if since is None else datetime.fromisoformat(since)
        start = start and start.replace(tzinfo=start.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InputError(f"--since: `{since}` is not a date; write it as 2026-12-01 or 2026-12-01T09:30") from None
    console.result(connect().usage(start), json, lambda used: show_usage(used, start))


def doctor(
    spec_file: Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="Also check what this run needs.")] = None,
    live: Annotated[
        str | None,
        typer.Option(metavar="PROVIDER", help="Rent this cloud's cheapest machine for one step. It asks first."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="With --live, accept its price without being asked.")] = False,
    json: Json = False,
) -> None:
    """Check this machine, the server and its providers. Without --live, it rents nothing."""
    from flash.cli.output.checks import show_checkup
    from flash.cli.preflight.doctor import check_up
    from flash.core.checkup import Checkup

    if live is not None and spec_file:
        raise typer.BadParameter("--live trains a task of its own, so it takes no SPEC")
    if yes and live is None:
        raise typer.BadParameter("--yes goes with --live")
    checkup: Checkup
    if live is not None:
        from flash.cli.preflight.live import check_live

        checkup = check_live(live, console.note if yes else _ask_to_rent)
    else:
        with console.status("checking"):
            checkup = check_up(spec_file)
    console.result(checkup, json, show_checkup)
    raise typer.Exit(0 if checkup.ok else 1)


def _ask_to_rent(price: str) -> None:
    console.note(price)
    if not sys.stdin.isatty():
        raise InputError("nothing was rented, since there is no terminal to ask in; add --yes to accept that price")
    typer.confirm("Rent it?", abort=True, err=True)
