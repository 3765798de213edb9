"""`flash dashboard`."""

from typing import Annotated

import typer

from flash.cli.options import Json


def dashboard(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Open this run's page.")] = None,
    link: Annotated[
        bool, typer.Option("--link", help="Open nothing; print a link that holds your key, as for another machine.")
    ] = False,
    json: Json = False,
) -> None:
    """Open the dashboard in a browser: runs, curves, rollouts, verdicts and deployments."""
    from urllib.parse import urlencode

    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.cli.output.browser import open_privately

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
