"""`flash server`."""

from flash.cli.options import Json, group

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
    from flash.cli.output import console
    from flash.client.embedded_server import EmbeddedServer, paid_machines
    from flash.core.wording import dollars

    plane = EmbeddedServer()
    paid = paid_machines(address) if (address := plane.address()) else []
    stopped = plane.stop()
    for one in paid:
        console.warn(
            f"{one.name} is still open at {one.provider}, for {dollars(one.hourly_usd)} an hour. Until the server is "
            f"back, no cap is kept. To end it: flash runs cancel {one.run}"
        )
    if json:
        console.print_json({"stopped": stopped})
    else:
        note = "Stopped the control plane. That cancels no run: use `flash runs cancel` for those."
        console.say(note if stopped else "The control plane was not running.")


@app.command()
def status(json: Json = False) -> None:
    """Show whether it runs, and where. --json includes its API key."""
    from flash.cli.output import console
    from flash.client.embedded_server import EmbeddedServer

    plane = EmbeddedServer()
    address = plane.address()
    if json:
        found = {name: getattr(address, name, None) for name in ("url", "api_key", "pid")}
        console.print_json({"running": address is not None, **found, "data_dir": plane.files.folder})
    else:
        state = f"is running at {address.url} (process {address.pid})" if address else "is not running"
        console.say(f"The control plane {state}. Its data is in {plane.files.folder}.")
