"""`flash models`."""

import re
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from flash.cli.connection import choose_device, connect
from flash.cli.options import Json, MaxTokens, Target, Temperature, TrustRemoteCode, finite, group
from flash.cli.output import console
from flash.cli.output.models import show_answer, show_catalog, show_deployment, show_deployments
from flash.core.errors import FlashError
from flash.core.gguf import GGUF_TYPES

app = group("List the catalog's models, and serve or export trained adapters.")

WAIT_SECONDS = 2400
_PRECISIONS = ("bfloat16", "float16", "float32")


class WithBareWait(TyperCommand):
    """`--wait` may stand without its number."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def filled(word: str, following: str) -> str:
            return f"--wait={WAIT_SECONDS}" if word == "--wait" and not re.fullmatch(r"[\d.]+", following) else word

        return super().parse_args(ctx, list(map(filled, args, [*args[1:], ""])))


@app.command(cls=WithBareWait)
def deploy(
    reference: Annotated[str, typer.Argument(metavar="RUN[/step-N]", help="A run (its latest checkpoint) or a step.")],
    name: Annotated[str | None, typer.Option(help="What clients send as `model`. By default, the run's id.")] = None,
    idle_seconds: Annotated[
        float | None,
        typer.Option(min=0, callback=finite, help="Scale to zero after this long without a request: 600; 0 never."),
    ] = None,
    max_cost_usd: Annotated[
        float | None,
        typer.Option(min=0, callback=finite, help="Take it down before it has cost this much: at first 100; 0 never."),
    ] = None,
    provider: Annotated[str | None, typer.Option(help="By default, those that the run could use.")] = None,
    gpu: Annotated[str | None, typer.Option(metavar="TYPE", help="By default, the cheapest that fits.")] = None,
    wait: Annotated[
        float, typer.Option(metavar="[SECONDS]", min=0, callback=finite, help="How long to wait until it is ready.")
    ] = WAIT_SECONDS,
    background: Annotated[bool, typer.Option("--background", help="Return at once.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Make the server's checks, and deploy nothing.")] = False,
    json: Json = False,
) -> None:
    """Serve a checkpoint to OpenAI and Anthropic clients. A name that is in use moves to it once it is ready."""
    from flash.cli.deployments import until_ready
    from flash.client.login import shared_url
    from flash.core.deployments import NAME_PATTERN
    from flash.core.ids import CheckpointRef

    wanted = CheckpointRef.parse(reference)
    if name is not None and not re.fullmatch(NAME_PATTERN, name):
        raise typer.BadParameter("use up to 64 letters, digits, `-`, `_` and `.`", param_hint="--name")
    options = {"idle_seconds": idle_seconds, "provider": provider, "gpu": gpu, "device": choose_device()}
    options["max_cost_usd"] = max_cost_usd
    client = connect(fresh=True)
    deployment = client.deploy(wanted, name, dry_run=dry_run, **{k: v for k, v in options.items() if v is not None})
    if wait and not (background or dry_run):
        deployment = until_ready(client, deployment, wait)
    if json:
        console.print_json(deployment)
    if deployment.state in ("failed", "undeployed"):
        raise FlashError(f"{deployment.checkpoint} is not served: {deployment.message or 'it was undeployed'}")
    if not json:
        show_deployment(deployment, is_shared=bool(shared_url()))


@app.command()
def deployments(json: Json = False) -> None:
    """List what is deployed, with what each has served."""
    console.result(connect().deployments(), json, show_deployments)


@app.command()
def undeploy(target: Target, json: Json = False) -> None:
    """Take down a name, a checkpoint, or all of a run's. Requests that are under way are still answered."""
    from flash.cli.deployments import deployed_as

    client = connect()
    names = [one.id for one in deployed_as(client, target)] if "/" in target else [target]
    gone = [one for name in names for one in client.undeploy(name)]
    if json:
        return console.print_json(gone)
    for one in gone:
        console.say(f"Undeployed {one.model} ({one.checkpoint}).")


@app.command()
def chat(
    target: Target,
    message: Annotated[str, typer.Option("--message", "-m", help="What to say.")],
    system: Annotated[str | None, typer.Option(help="By default, the one that it was trained with.")] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0,
    json: Json = False,
) -> None:
    """Ask a deployed model one thing, with the tools that it was trained with. Its reasoning goes to standard error."""
    from flash.cli.deployments import deployed_as, trained_tools

    client = connect()
    deployment = deployed_as(client, target)[0]
    # Where there is no system prompt, the endpoint adds the trained one.
    messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": message}]
    settings: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if tools := trained_tools(client, deployment):
        settings["tools"] = tools
    if not deployment.awake:
        console.note(f"Waking {deployment.model} (a cold start)", "dim")
    if json:
        return console.print_json(client.chat(deployment.model, messages, **settings))
    show_answer(client.stream_chat(deployment.model, messages, **settings))


@app.command()
def export(
    reference: Annotated[
        str | None, typer.Argument(metavar="RUN[/step-N]", help="A run (its latest checkpoint) or a step.")
    ] = None,
    to: Annotated[str | None, typer.Option("--to", metavar="DIR", help="The folder to write.")] = None,
    repository: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Upload it to the Hub.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="A whole model, with the adapter merged into it.")] = False,
    gguf: Annotated[
        str | None,
        typer.Option(metavar="|".join(GGUF_TYPES), help="A GGUF file for llama.cpp, with an Ollama Modelfile."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(_PRECISIONS),
            help="Of a merged model. By default, its base's, or float32 from a CPU's run.",
        ),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make a public repository, not a private one.")] = False,
    api_key: Annotated[str | None, typer.Option(metavar="TOKEN", help="For the Hub, in place of HF_TOKEN.")] = None,
    adapter_id: Annotated[str | None, typer.Option(metavar="RUN[/step-N]", help="The same as the argument.")] = None,
    check: Annotated[bool, typer.Option(help="Load it and generate before it is written.")] = True,
    system_prompt: Annotated[bool, typer.Option(help="Put the trained system prompt in the chat template.")] = True,
    trust_remote_code: TrustRemoteCode = False,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="Replace another export, and files that you have changed.")
    ] = False,
    json: Json = False,
) -> None:
    """Write a checkpoint as a PEFT adapter, a whole model or GGUF, with a model card, or upload it to the Hub."""
    if (reference is None) == (adapter_id is None):
        raise typer.BadParameter("name one checkpoint", param_hint="RUN[/step-N]")
    if to is None and repository is None:
        raise typer.BadParameter("give a folder, a --repository, or both", param_hint="--to")
    if gguf is not None:
        gguf = gguf.lower()  # llama.cpp writes Q4_K_M.
        if gguf not in GGUF_TYPES:
            raise typer.BadParameter(f"it is one of {', '.join(GGUF_TYPES)}", param_hint="--gguf")
        merge = True
    if dtype and not (merge and dtype in _PRECISIONS):
        raise typer.BadParameter(f"it goes with --merge, and is one of {', '.join(_PRECISIONS)}", param_hint="--dtype")
    if (public or api_key) and repository is None:
        raise typer.BadParameter("--public and --api-key go with it", param_hint="--repository")
    from flash.cli.export import Export, destination
    from flash.core.ids import CheckpointRef

    wanted = CheckpointRef.parse(reference or adapter_id or "")
    folder = None if to is None else destination(to, merge, force, gguf=bool(gguf))
    hub = None
    if repository is not None:
        from huggingface_hub import get_token

        from flash.client.hub_upload import Repository

        hub = Repository(repository, api_key or get_token(), public)
    job = Export(
        wanted,
        merge=merge,
        dtype=dtype,
        check=check,
        system_prompt=system_prompt,
        trust_remote_code=trust_remote_code,
        gguf=gguf,
    )
    done = job.to(folder, hub, force)
    if json:
        return console.print_json(done)
    if folder:
        library = "transformers" if merge else "PEFT"
        use = "Run it with llama.cpp or Ollama" if gguf else f"Load it with {library}"
        console.say(f"Wrote {done['checkpoint']} to {folder}. {use}:")
        for line in job.loading_code:
            console.say(f"  {line}")
    if hub:
        console.say(f"Uploaded {done['checkpoint']} to {done['url']}")


@app.command("list")
def list_models(json: Json = False) -> None:
    """List the catalog, with the memory and disk that each model needs."""
    from flash.plan.quote import catalog_needs

    console.result(catalog_needs(), json, show_catalog)
