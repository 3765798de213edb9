"""`flash worker`."""

from typing import Annotated

import typer

from flash.cli.connection import connect
from flash.cli.options import Json, group
from flash.cli.output import console

app = group('Add your own machines to a server\'s pool. Runs with [gpu] provider = "pool" are placed on them.')


@app.command()
def join(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server's address.")],
    name: Annotated[str | None, typer.Option(help="Its name in the pool; by default the host's.")] = None,
    hourly_usd: Annotated[float, typer.Option(help="What runs are charged per GPU-hour.")] = 0,
    gang_address: Annotated[
        str | None,
        typer.Option(
            metavar="IP",
            help="Also take runs on several machines, which listen on this private address with no authentication.",
        ),
    ] = None,
    allow_no_isolation: Annotated[
        bool,
        typer.Option("--allow-no-isolation", help="Join even without Landlock, when runs can read every file."),
    ] = False,
) -> None:
    """Take runs on this machine until Ctrl-C. Without --gang-address, it needs no inbound port.

    FLASH_API_KEY is a member key, or an operator's key, which is traded for one. Later starts need neither.
    """
    from flash.cli.worker_join import take_runs

    take_runs(url, name, hourly_usd, gang_address, allow_no_isolation)


@app.command("list")
def list_members(json: Json = False) -> None:
    """List the machines that have joined. For the server's operators."""
    from flash.cli.output.machines import show_members
    from flash.providers.pool_protocol import PoolMember

    members = [PoolMember(**member) for member in connect().call("GET", "/pool/members")]
    console.result(members, json, show_members)
