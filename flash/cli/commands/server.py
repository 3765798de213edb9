"""`flash server`."""

from flash.cli.options import Json, group
from flash.cli.output import console
from flash.core.wording import dollars

app = group("The control plane on this machine. It starts by itself when needed, and exits when idle.")


@app.command()
def start(json: Json = False) -> None:
    """Start it now."""
    from flash.client.embedded_server import EmbeddedServer

    EmbeddedServer().start(fresh_environment=True)
    status(json)


@app.command()
def stop(json: Json = False) -> None:
    """Stop it. Unfinished runs go on when it next starts."""
    from flash.client.embedded_server import EmbeddedServer, paid_machines
    from flash.core.machines import PROVIDERS

    server = EmbeddedServer()
    address = server.address()
    paid = paid_machines(address) if address else []
    stopped = server.stop()
    for one in paid:
        ends_itself = PROVIDERS[one.provider].ends_itself
        ending = "it ends itself after 10 minutes" if one.serves else "it stops itself when it is done or at its cap"
        meanwhile = ending if ends_itself else "it bills on past any cap"
        console.warn(
            f"{one.name} is still rented at {one.provider}, for {dollars(one.hourly_usd)} an hour. Until the server is "
            f"back, {meanwhile}. To end it: flash runs cancel {one.run}"
        )
    sentence = "Stopped the control plane. That cancels no run: use `flash runs cancel` for those."
    console.result({"stopped": stopped}, json, sentence if stopped else "The control plane was not running.")


@app.command()
def status(json: Json = False) -> None:
    """Show whether it runs, and where. --json includes its API key."""
    from flash.client.embedded_server import EmbeddedServer

    server = EmbeddedServer()
    address = server.address()
    found = {name: getattr(address, name, None) for name in ("url", "api_key", "pid")}
    state = f"is running at {address.url} (process {address.pid})" if address else "is not running"
    sentence = f"The control plane {state}. Its data is in {server.files.folder}."
    console.result({"running": address is not None, **found, "data_dir": server.files.folder}, json, sentence)
