"""`flash models`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from flash.cli.options import Json, group
from flash.core.errors import FlashError

app = group("List the catalog's models, and take trained adapters out of Flash.")


@app.command("list")
def list_models(json: Json = False) -> None:
    """List the catalog, with the memory and disk that each model needs."""
    from flash.cli import console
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
        "The least memory on one card with the default settings; opd with a teacher of the same size.\n"
        "A teacher needs disk of its own. Any other model is planned from its config.json.",
        "dim",
    )


@app.command()
def export(
    reference: Annotated[str, typer.Argument(metavar="RUN[/step-N]", help="A run (its latest checkpoint) or a step.")],
    to: Annotated[str, typer.Option("--to", metavar="DIR", help="The folder to write.")],
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace another adapter in that folder.")] = False,
    json: Json = False,
) -> None:
    """Write a checkpoint as a standard PEFT adapter."""
    from flash.cli import console
    from flash.cli.embedded import connect
    from flash.core.ids import CheckpointRef, file_digest
    from flash.core.wire import ADAPTER_FILES

    wanted, folder = CheckpointRef.parse(reference), Path(os.path.expanduser(to)).resolve()
    if not to or (folder.exists() and not folder.is_dir()):
        raise FlashError(f"--to must name a folder, and `{to}` is not one")
    if (folder / "config.json").exists():
        raise FlashError(f"{folder} looks like a model; transformers would load the adapter with it from then on")
    client = connect()
    checkpoint = client.checkpoint(wanted)
    for name in ADAPTER_FILES:
        if not force and (folder / name).exists() and file_digest(folder / name) != checkpoint.files[name]:
            raise FlashError(f"{folder} holds another adapter; choose a new folder, or replace it with --force")
    if wanted.step is None and not checkpoint.final:
        console.warn(f"{wanted.run} has not finished; its latest checkpoint is step {checkpoint.step}")
    client.download_checkpoint(checkpoint, folder, ADAPTER_FILES)
    if json:
        console.print_json({"path": folder, "checkpoint": checkpoint.id, "model": checkpoint.model})
    else:
        console.say(f"Wrote {checkpoint.id} to {folder}. Load it with PEFT:")
        console.say(f"  peft.AutoPeftModelForCausalLM.from_pretrained({str(folder)!r})")
