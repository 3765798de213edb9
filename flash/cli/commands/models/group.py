"""`flash models`."""

from flash.cli.commands.models import deployments, export
from flash.cli.options import Json, group

app = group("List the catalog's models, and serve or export trained adapters.")
app.command("deploy", cls=deployments.WithBareWait)(deployments.deploy)
app.command("deployments")(deployments.deployments)
app.command("undeploy")(deployments.undeploy)
app.command("chat")(deployments.chat)
app.command("export")(export.export)


@app.command("list")
def list_models(json: Json = False) -> None:
    """List the catalog, with the memory and disk that each model needs."""
    from flash.cli.output import console
    from flash.plan.needs import catalog_needs

    models = catalog_needs()
    if json:
        console.print_json(models)
        return
    rows = [[m.id, f"{m.parameters / 1e9:.2f}B", m.weights_gib, *m.memory_gib.values(), m.disk_gb] for m in models]
    console.print_table(
        ["model", "size", "weights GiB", *(f"{name} GiB" for name in models[0].memory_gib), "disk GB"], rows
    )
    console.note(
        "The least memory on one GPU with the default settings; opd with a teacher of the same size.\n"
        "A teacher needs disk of its own. Any other model is planned from its config.json.",
        "dim",
    )
