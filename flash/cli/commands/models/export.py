"""`flash models export`."""

from typing import Annotated

import typer

from flash.cli.options import Json

_PRECISIONS = ("bfloat16", "float16", "float32")


def export(
    reference: Annotated[
        str | None, typer.Argument(metavar="RUN[/step-N]", help="A run (its latest checkpoint) or a step.")
    ] = None,
    to: Annotated[str | None, typer.Option("--to", metavar="DIR", help="The folder to write.")] = None,
    repository: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to the Hub.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="A whole model, with the adapter merged into it.")] = False,
    dtype: Annotated[
        str | None, typer.Option(metavar="|".join(_PRECISIONS), help="Of a merged model. By default, its base's.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a public repository, not a private one.")] = False,
    api_key: Annotated[str | None, typer.Option(metavar="TOKEN", help="For the Hub, in place of HF_TOKEN.")] = None,
    adapter_id: Annotated[str | None, typer.Option(metavar="RUN[/step-N]", help="The same as the argument.")] = None,
    check: Annotated[bool, typer.Option(help="Load it and generate before it is written.")] = True,
    system_prompt: Annotated[bool, typer.Option(help="Put the trained system prompt in the chat template.")] = True,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code here, to load it.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Replace another export, and files that you have changed.")
    ] = False,
    json: Json = False,
) -> None:
    """Write a checkpoint as a PEFT adapter or a whole model, with a model card, or upload it to the Hub."""
    if (reference is None) == (adapter_id is None):
        raise typer.BadParameter("name one checkpoint", param_hint="RUN[/step-N]")
    if to is None and repository is None:
        raise typer.BadParameter("give a folder, a --repository, or both", param_hint="--to")
    if dtype and not (merge and dtype in _PRECISIONS):
        raise typer.BadParameter(f"it goes with --merge, and is one of {', '.join(_PRECISIONS)}", param_hint="--dtype")
    if (public or api_key) and repository is None:
        raise typer.BadParameter("--public and --api-key go with it", param_hint="--repository")
    from flash.cli.commands.models.export_builder import Export, hub_repository
    from flash.cli.commands.models.export_folder import destination
    from flash.cli.output import console
    from flash.core.ids import CheckpointRef

    wanted = CheckpointRef.parse(reference or adapter_id or "")
    folder = None if to is None else destination(to, merge, force)
    hub = None if repository is None else hub_repository(repository, api_key, public)
    job = Export(
        wanted, merge=merge, dtype=dtype, check=check, system_prompt=system_prompt, trust_remote_code=trust_remote_code
    )
    done = job.to(folder, hub, force)
    if json:
        return console.print_json(done)
    if folder:
        console.say(f"Wrote {done['checkpoint']} to {folder}. Load it with {'transformers' if merge else 'PEFT'}:")
        for line in job.loading_code:
            console.say(f"  {line}")
    if hub:
        console.say(f"Uploaded {done['checkpoint']} to {done['url']}")
