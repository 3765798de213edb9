"""`flash models deploy`, `deployments`, `undeploy` and `chat`."""

import re
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from flash.cli.options import Json, finite
from flash.core.errors import FlashError

if TYPE_CHECKING:
    from flash.client import Client
    from flash.core.deployments import Deployment

WAIT_SECONDS = 2400
POLL_SECONDS = 0.3

Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A deployment's name, or a RUN[/step-N] that is deployed.")
]
MaxTokens = Annotated[int, typer.Option(min=1, help="The most in one answer.")]
Temperature = Annotated[float, typer.Option(min=0, callback=finite, help="0 is greedy.")]


class WithBareWait(TyperCommand):
    """`--wait` may stand without its number."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def filled(word: str, following: str) -> str:
            return f"--wait={WAIT_SECONDS}" if word == "--wait" and not re.fullmatch(r"[\d.]+", following) else word

        return super().parse_args(ctx, list(map(filled, args, [*args[1:], ""])))


def deploy(
    reference: Annotated[str, typer.Argument(metavar="RUN[/step-N]", help="A run (its latest checkpoint) or a step.")],
    name: Annotated[str | None, typer.Option(help="What clients send as `model`. By default, the run's id.")] = None,
    idle_seconds: Annotated[
        float | None,
        typer.Option(min=0, callback=finite, help="Sleep after this long without a request: 600; 0 never."),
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
    from flash.cli.connection import choose_device, connect
    from flash.cli.output import console
    from flash.core.deployments import NAME_PATTERN
    from flash.core.ids import CheckpointRef

    wanted = CheckpointRef.parse(reference)
    if name is not None and not re.fullmatch(NAME_PATTERN, name):
        raise typer.BadParameter("use up to 64 letters, digits, `-`, `_` and `.`", param_hint="--name")
    options = {"idle_seconds": idle_seconds, "provider": provider, "gpu": gpu, "device": choose_device()}
    client = connect(fresh=True)
    deployment = client.deploy(wanted, name, dry_run=dry_run, **{k: v for k, v in options.items() if v is not None})
    if wait and not (background or dry_run):
        deployment = _until_ready(client, deployment, wait)
    if json:
        console.print_json(deployment)
    if deployment.state in ("failed", "undeployed"):
        raise FlashError(f"{deployment.checkpoint} is not served: {deployment.message or 'it was undeployed'}")
    if not json:
        _describe(deployment)


def deployments(json: Json = False) -> None:
    """List what is deployed, with what each has served."""
    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.core.wording import dollars

    found = connect().deployments()
    if json:
        return console.print_json(found)
    if not found:
        return console.say("Nothing is deployed. `flash models deploy RUN` serves a checkpoint.")
    rows = [
        [x.model, x.checkpoint, _state(x), f"{x.requests:,}", f"{x.completion_tokens:,}", x.host, _share(x)]
        for x in found
    ]
    console.print_table(["model", "checkpoint", "state", "requests", "tokens out", "host", "an hour"], rows)
    if total := sum(one.hourly_share_usd for one in found):
        console.say(f"Together they cost {dollars(total)} an hour.")
    for one in (one for one in found if not one.awake):
        console.say(f"{one.model}: {one.message}")
    console.note(f"Base URL: {found[0].url}", "dim")


def undeploy(target: Target, json: Json = False) -> None:
    """Take down a name, a checkpoint, or all of a run's. Requests that are under way are still answered."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    client = connect()
    names = [one.id for one in deployed_as(client, target)] if "/" in target else [target]
    gone = [one for name in names for one in client.undeploy(name)]
    if json:
        return console.print_json(gone)
    for one in gone:
        console.say(f"Undeployed {one.model} ({one.checkpoint}).")


def chat(
    target: Target,
    message: Annotated[str, typer.Option("--message", "-m", help="What to say.")],
    system: Annotated[str | None, typer.Option(help="By default, the one that it was trained with.")] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0,
    json: Json = False,
) -> None:
    """Ask a deployed model one thing, with the tools that it was trained with. Its reasoning goes to standard error."""
    from flash.cli.connection import connect
    from flash.cli.output import console

    client = connect()
    deployment = deployed_as(client, target)[0]
    # Where there is none, the endpoint adds the trained one.
    messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": message}]
    settings: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if tools := _trained_tools(client, deployment):
        settings["tools"] = tools
    if not deployment.awake:
        console.note(f"Waking {deployment.model}", "dim")
    if json:
        return console.print_json(client.chat(deployment.model, messages, **settings))
    finish = None
    has_reasoned = False
    has_spoken = False
    for chunk in client.stream_chat(deployment.model, messages, **settings):
        delta = chunk["choices"][0]["delta"]
        finish = chunk["choices"][0]["finish_reason"]
        if thought := delta.get("reasoning_content"):
            console.err.print(console.text(thought, "dim"), end="")
            has_reasoned = True
        if said := delta.get("content"):
            console.err.print(end="\n" * has_reasoned)
            console.out.print(console.text(said), end="")
            has_reasoned = False
            has_spoken = True
        for call in delta.get("tool_calls", ()):
            console.err.print(end="\n" * has_reasoned)
            written = f"{call['function']['name']}({call['function']['arguments']})"
            console.out.print(console.text("\n" * has_spoken + written), end="")
            has_reasoned = False
            has_spoken = True
    console.say()
    if finish == "length":
        console.warn("the answer was cut off; raise --max-tokens")


def deployed_as(client: "Client", target: str) -> list["Deployment"]:
    """Those that a name or a reference stands for, the one that answers first."""
    from flash.core.errors import NotFoundError
    from flash.core.ids import is_checkpoint_ref

    every = client.deployments()
    found = [one for one in every if target in (one.model, one.id)]
    if not found and is_checkpoint_ref(target):
        start = f"{client.checkpoint(target).id}/" if "/" in target else f"{target}/"
        found = [one for one in reversed(every) if f"{one.checkpoint}/".startswith(start)]
        if not found:
            raise NotFoundError(f"{target} is not deployed; `flash models deploy {target}` deploys it")
    if not found:
        raise NotFoundError(f"`{target}` is not deployed; `flash models deployments` lists what is")
    return sorted(found, key=lambda one: (one.state != "ready", one.state == "failed"))


def _trained_tools(client: "Client", deployment: "Deployment") -> list[dict[str, Any]]:
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from flash.core.prompting import PROMPTING_FILE, Prompting

    checkpoint = client.checkpoint(deployment.checkpoint)
    if PROMPTING_FILE not in checkpoint.files:
        return []
    with TemporaryDirectory(prefix="flash-") as folder:
        client.download_checkpoint(checkpoint, Path(folder), [PROMPTING_FILE])
        return Prompting.model_validate_json(Path(folder, PROMPTING_FILE).read_bytes()).tools


def _until_ready(client: "Client", deployment: "Deployment", seconds: float) -> "Deployment":
    from flash.cli.output import console
    from flash.core.wording import duration

    deadline = time.monotonic() + seconds
    shown = None
    client.patience = 300
    try:
        while deployment.state.is_pending:
            if time.monotonic() > deadline:
                raise FlashError(
                    f"{deployment.model} is not ready after {duration(seconds)} ({deployment.message}). "
                    "It goes on; `flash models deployments` shows it"
                )
            if deployment.message != shown:
                console.note(f"{deployment.model}: {(shown := deployment.message)}", "dim")
            time.sleep(POLL_SECONDS)
            deployment = client.deployment(deployment.id)
    except KeyboardInterrupt:
        console.note(f"It goes on. To stop it: flash models undeploy {deployment.id}")
        raise typer.Exit(130) from None
    return deployment


def _describe(one: "Deployment") -> None:
    from flash.cli.output import console
    from flash.client.login import shared_url
    from flash.core.wording import dollars, duration

    if one.state == "dry_run":
        return console.say(f"{one.checkpoint} could be deployed as {one.model}. Nothing was deployed.")
    console.say(f"{one.checkpoint} is {_state(one).replace('_', ' ')}: {one.message}.")
    key = "your own" if shared_url() else "`flash server status --json` has it"
    console.say(f"  base URL  {one.url}\n  model     {one.model}\n  API key   {key}")
    rate = f"Its machine costs {dollars(one.hourly_usd)} an hour. " if one.hourly_usd else ""
    sleep = f"sleeps after {duration(one.idle_seconds)} without a request, and wakes on the next"
    console.say(f"{rate}It {sleep if one.idle_seconds else 'keeps its machine until it is undeployed'}.")


def _state(one: "Deployment") -> str:
    return one.status if one.status and not one.awake else one.state


def _share(one: "Deployment") -> str:
    from flash.core.wording import dollars

    whole = f" of {dollars(one.hourly_usd)}" if one.hourly_usd and one.sharing > 1 else ""
    return f"{dollars(one.hourly_share_usd)}{whole}"
