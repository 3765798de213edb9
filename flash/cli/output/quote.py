"""A run's estimated price and time."""

from flash.cli.output import console
from flash.core.machines import CLOUDS, CPU
from flash.core.quote import Choice, Quote
from flash.core.wording import counted, dollars, duration, on_machines
from flash.spec.jobs import InferenceSpec
from flash.spec.schema import RunSpec
from flash.spec.sweep import SweepSpec

_PART_NAMES = {
    "setup": "set-up",
    "training": "training and saves",
    "network": "network (modelled)",
    "teacher_api": "teacher's API",
    "judge": "waiting for the judge",
    "judge_api": "judge's API",
    "api": "APIs",
}
_PLAN_FLAGS = {
    "recompute": "gradient checkpointing",
    "compile": "torch.compile",
    "sleep": "vLLM in sleep mode during each update",
    "fp8": "the base's products in fp8",
    "graph_tokens": "CUDA graphs",
    "one_copy": "the verdict sampled from the trainer's weights",
    "offload": "activations offloaded to host memory",
}


def show_quote(quote: Quote, spec: RunSpec, json: bool) -> None:
    """`flash train --cost`."""
    console.result(quote, json, lambda quote: _show(quote, spec))
    console.warn(*quote.warnings)


def show_list_price(quote: Quote) -> None:
    """In two lines, before a run."""
    console.note(f"At list prices: {_headline(quote)}")
    console.note(_caps_line(quote))


def _headline(quote: Quote) -> str:
    price = "an unknown price" if quote.total_usd is None else dollars(quote.total_usd)
    time = f"about {duration(quote.seconds)}" if quote.seconds else "an unknown time"
    return f"{price} and {time} on {_machine(quote)} at {quote.provider} ({dollars(quote.hourly_usd)} an hour)"


def _caps_line(quote: Quote) -> str:
    return f"Caps: {quote.caps.describe() or 'none'}"


def _show(quote: Quote, spec: RunSpec) -> None:
    subject = f"{spec.algorithm} on {spec.model}"
    facts = [counted(quote.steps, "step") + (f" of {quote.step_seconds:.2f} s" if quote.step_seconds else "")]
    if isinstance(spec, SweepSpec):
        subject = f"A sweep of {len(spec.points)} trials of {subject}"
    if isinstance(spec, InferenceSpec):
        subject = f"The {spec.kind}"
        facts = [counted(len(spec.models), "model")]
    console.say(f"{subject}: {_headline(quote)}", "bold")
    facts += [f"{quote.memory_gib:.1f} GiB on each GPU"] if quote.memory_gib else []
    console.say(", ".join([*facts, f"{quote.disk_gb} GB of disk"] if quote.provider in CLOUDS else facts))
    if plan := quote.plan:
        chosen = [words for flag, words in _PLAN_FLAGS.items() if plan.get(flag)]
        if quote.sharded:
            chosen.append("weights sharded across the GPUs")
        console.say(", ".join([f"Plan: micro-batches of up to {plan['pack_tokens']:,} tokens", *chosen]))
    console.say(_caps_line(quote))
    if any(part.seconds or part.usd for part in quote.parts.values()):
        console.say()
        parts = [(_PART_NAMES.get(name, name), part.seconds, part.usd) for name, part in quote.parts.items()]
        parts.append(("total", quote.seconds or 0, quote.total_usd or 0))
        rows = [(name, duration(time) if time else "-", dollars(usd)) for name, time, usd in parts if time or usd]
        console.print_table(["", "time", "cost"], rows)
    if quote.alternatives:
        console.say()
        headings = ["alternative", "provider", "per hour", "time", "cost"]
        console.print_table(headings, [_alternative(choice) for choice in quote.alternatives])
    console.say("\nAssumed:")
    for assumption in quote.assumptions:
        console.say(f"  - {assumption}")


def _machine(choice: Choice) -> str:
    if choice.gpu == CPU and choice.nodes == 1:
        return "a CPU"
    return f"{choice.count} x {choice.gpu}{on_machines(choice.nodes)}"


def _alternative(choice: Choice) -> list[str]:
    machine = _machine(choice)
    if choice.count > 1:
        machine += " (multi-GPU speed not measured)"
    time = duration(choice.seconds) if choice.seconds else "-"
    if choice.outlasts_time_cap:
        time += " (over the time cap)"
    cost = "-" if choice.total_usd is None else dollars(choice.total_usd)
    return [machine, choice.provider, dollars(choice.hourly_usd), time, cost]
