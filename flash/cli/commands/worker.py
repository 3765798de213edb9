"""`flash worker`."""

from typing import Annotated

import typer

from flash.cli.options import Json, group

app = group('Lend machines to a server. Runs with [gpu] provider = "pool" are placed on them.')


@app.command()
def join(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server's address.")],
    name: Annotated[str | None, typer.Option(help="Its name in the pool; by default the host's.")] = None,
    hourly_usd: Annotated[float, typer.Option(help="What the ledger charges for an hour of one GPU.")] = 0,
) -> None:
    """Take runs on this machine until Ctrl-C. It only dials out.

    FLASH_API_KEY is a member key, or an operator's key, which is traded for one. Later starts need neither.
    """
    from flash.cli.commands.worker_join import take_runs

    take_runs(url, name, hourly_usd)


@app.command("list")
def list_members(json: Json = False) -> None:
    """List the machines that have joined. For the server's operators."""
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.cli.preflight.machine import describe
    from flash.providers.pool_protocol import PoolMember

    members = [PoolMember(**member) for member in connect().call("GET", "/pool/members")]
    if json:
        console.print_json(members)
    elif not members:
        console.say("No machine has joined. Run `flash worker join URL` on one.")
    else:
        rows = [
            [
                *(one.name, one.state, describe(one.cards), one.free_cards if one.cards else "-", len(one.machines)),
                *(f"{one.hourly_usd:.2f}", f"{one.heard_at.astimezone():%b %d %H:%M:%S}", one.key_id or "-"),
            ]
            for one in members
        ]
        console.print_table(["name", "state", "cards", "free", "runs", "$/card-hour", "last heard", "key"], rows)
