"""The catalog, deployments, and a deployed model's answer."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from flash.cli.output import console
from flash.core.wording import dollars, duration

if TYPE_CHECKING:
    from flash.core.deployments import Deployment
    from flash.core.quote import CatalogModel


def show_catalog(models: list["CatalogModel"]) -> None:
    """`flash models list`."""
    headings = ["model", "size", "weights GiB", *(f"{name} GiB" for name in models[0].memory_gib), "disk GB"]
    rows = [[m.id, f"{m.parameters / 1e9:.2f}B", m.weights_gib, *m.memory_gib.values(), m.disk_gb] for m in models]
    console.print_table(headings, rows)
    console.note(
        "The least GPU memory that each algorithm needs on one GPU, with the default settings.\n"
        "sft with a reward also samples for its verdict, from a second copy of the weights.\n"
        "opd (on-policy distillation) is counted with a teacher of the same size, which needs disk of its own.\n"
        "A model that is not listed is sized from its config.json, or built without its weights.",
        "dim",
    )


def show_deployments(deployments: list["Deployment"]) -> None:
    """`flash models deployments`."""
    if not deployments:
        return console.say("Nothing is deployed. `flash models deploy RUN` serves a checkpoint.")
    rows = [
        [x.model, x.checkpoint, _state(x), f"{x.requests:,}", f"{x.completion_tokens:,}", x.host, _share(x)]
        for x in deployments
    ]
    console.print_table(["model", "checkpoint", "state", "requests", "tokens out", "served by", "per hour"], rows)
    if total := sum(one.hourly_share_usd for one in deployments):
        console.say(f"Together they cost {dollars(total)} an hour.")
    for one in deployments:
        if one.cost_usd:
            cap = f"of its cap of {dollars(one.max_cost_usd)}" if one.max_cost_usd else "so far, with no cap"
            console.say(f"{one.model} has cost {dollars(one.cost_usd)} {cap}.")
        if not one.awake:
            console.say(f"{one.model}: {one.message}")
    console.note(f"Base URL: {deployments[0].url}", "dim")


def show_deployment(one: "Deployment", is_shared: bool) -> None:
    """`flash models deploy`: how to call it, and what it costs."""
    if one.state == "dry_run":
        return console.say(f"{one.checkpoint} could be deployed as {one.model}. Nothing was deployed.")
    console.say(f"{one.checkpoint} is {_state(one).replace('_', ' ')}: {one.message}.")
    key = "your own" if is_shared else "`flash server status --json` has it"
    console.say(f"  base URL  {one.url}\n  model     {one.model}\n  API key   {key}")
    rate = f"Its machine costs {dollars(one.hourly_usd)} an hour. " if one.hourly_usd else ""
    idle = f"scales to zero after {duration(one.idle_seconds)} without a request; the next one is a cold start"
    console.say(f"{rate}It {idle if one.idle_seconds else 'keeps its machine until it is undeployed'}.")
    if one.hourly_usd and one.max_cost_usd:
        console.say(f"It is taken down before it has cost {dollars(one.max_cost_usd)} (--max-cost-usd).")


def show_answer(chunks: Iterable[dict[str, Any]]) -> None:
    """A chat completion as it streams in. Its reasoning goes to standard error."""
    finish_reason = None
    is_reasoning = False
    has_spoken = False

    def speak(text: str) -> None:
        nonlocal is_reasoning, has_spoken
        if is_reasoning:
            console.note("")
        console.say(text, end="")
        is_reasoning = False
        has_spoken = True

    for chunk in chunks:
        delta = chunk["choices"][0]["delta"]
        finish_reason = chunk["choices"][0]["finish_reason"]
        if thought := delta.get("reasoning_content"):
            console.note(thought, "dim", end="")
            is_reasoning = True
        if content := delta.get("content"):
            speak(content)
        for call in delta.get("tool_calls", ()):
            written = f"{call['function']['name']}({call['function']['arguments']})"
            speak(f"\n{written}" if has_spoken else written)
    console.say()
    if finish_reason == "length":
        console.warn("the answer was cut off; raise --max-tokens")


def _state(one: "Deployment") -> str:
    return one.status if one.status and not one.awake else one.state


def _share(one: "Deployment") -> str:
    whole = f" of {dollars(one.hourly_usd)}" if one.hourly_usd and one.sharing > 1 else ""
    return f"{dollars(one.hourly_share_usd)}{whole}"
