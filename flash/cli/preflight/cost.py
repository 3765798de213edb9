"""`flash train --cost`."""

from collections.abc import Sequence
from pathlib import Path

from flash.chat.model_source import ModelSource
from flash.cli.connection import choose_device, connect
from flash.cli.output import console
from flash.cli.preflight.inputs import fetch_lineage, gather_inputs
from flash.cli.preflight.profiles import find_profile
from flash.client.login import shared_url
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.machines import CLOUDS, CPU
from flash.core.profile import Profile
from flash.core.quote import Caps, Choice, Quote
from flash.core.wording import counted, dollars, duration
from flash.plan.gpus import listed_offers
from flash.plan.quote import make_quote, quoted_providers
from flash.plan.teacher_api import UNPRICED
from flash.spec.schema import RunSpec

_PART_NAMES = {"setup": "set-up", "teacher_api": "teacher's API"}


def quote_spec(spec: RunSpec, workspace: Workspace, spec_folder: Path) -> Quote:
    spec, _, teacher = fetch_lineage(spec, workspace)
    spec = gather_inputs(spec, workspace, spec_folder)
    spec, profile = find_profile(spec, ModelSource.of_teacher(spec, teacher), workspace)
    settings = load_settings()
    providers = quoted_providers(spec, settings.default_providers)
    if not shared_url() and all(map(listed_offers, providers)):  # List prices need no server.
        return _quote_clouds(spec, profile, providers, settings.default_providers)
    return connect(fresh=True).quote(spec, profile, choose_device())


def show_cloud_price(spec: RunSpec, profile: Profile) -> Caps | None:
    """Before a run that is known to rent: its price and caps, or the error that nothing fits. Returns the caps."""
    settings = load_settings()
    providers = spec.gpu.named_providers or ([] if shared_url() else settings.default_providers)
    if not providers or not all(map(listed_offers, providers)):
        return None
    quote = _quote_clouds(spec, profile, providers, providers)
    console.note(f"At list prices: {_headline(quote)}")
    console.note(_caps_line(quote))
    for warning in quote.warnings:
        if warning != UNPRICED:  # The checks have said so.
            console.warn(warning)
    return quote.caps


def _quote_clouds(spec: RunSpec, profile: Profile, clouds: Sequence[str], defaults: Sequence[str]) -> Quote:
    return make_quote(spec, profile, [offer for cloud in clouds for offer in listed_offers(cloud)], defaults)


def _headline(quote: Quote) -> str:
    price = "an unknown price" if quote.total_usd is None else dollars(quote.total_usd)
    time = f"about {duration(quote.seconds)}" if quote.seconds else "an unknown time"
    return f"{price} and {time} on {_machine(quote)} at {quote.provider} ({dollars(quote.hourly_usd)} an hour)"


def _caps_line(quote: Quote) -> str:
    return f"Caps: {quote.caps.describe() or 'none'}"


def show_quote(quote: Quote, spec: RunSpec, json: bool) -> None:
    if json:
        console.print_json(quote)
    else:
        _show(quote, spec)
    for warning in quote.warnings:
        console.warn(warning)


def _show(quote: Quote, spec: RunSpec) -> None:
    console.say(f"{spec.algorithm} on {spec.model}: {_headline(quote)}", "bold")
    facts = [counted(quote.steps, "step") + (f" of {quote.step_seconds:.2f} s" if quote.step_seconds else "")]
    facts += [f"{quote.memory_gib:.1f} GiB on each GPU"] if quote.memory_gib else []
    console.say(", ".join([*facts, f"{quote.disk_gb} GB of disk"] if quote.provider in CLOUDS else facts))
    if plan := quote.plan:
        flags = {"recompute": "activations recomputed", "compile": "compiled layers", "sleep": "a sampler that sleeps"}
        chosen = [words for flag, words in flags.items() if plan[flag]] + (["weights split"] if quote.sharded else [])
        console.say(", ".join([f"Plan: up to {plan['pack_tokens']:,} tokens a pass", *chosen]))
    console.say(_caps_line(quote))
    if any(part.seconds or part.usd for part in quote.parts.values()):
        console.say()
        parts = [(_PART_NAMES.get(name, name), part.seconds, part.usd) for name, part in quote.parts.items()]
        parts.append(("total", quote.seconds or 0, quote.total_usd or 0))
        rows = [(name, duration(time) if time else "-", dollars(usd)) for name, time, usd in parts if time or usd]
        console.print_table(["", "time", "cost"], rows)
    if quote.alternatives:
        console.say()
        headings = ["next best", "provider", "an hour", "time", "cost"]
        console.print_table(headings, map(_alternative, quote.alternatives))
    console.say("\nAssumed:")
    for assumption in quote.assumptions:
        console.say(f"  - {assumption}")


def _machine(choice: Choice) -> str:
    return "a CPU" if choice.gpu == CPU else f"{choice.count} x {choice.gpu}"


def _alternative(choice: Choice) -> list[str]:
    time = (duration(choice.seconds) if choice.seconds else "-") + " (beyond the cap)" * choice.outlasts_time_cap
    cost = "-" if choice.total_usd is None else dollars(choice.total_usd)
    return [
        _machine(choice) + " (modelled)" * (choice.count > 1),
        choice.provider,
        dollars(choice.hourly_usd),
        time,
        cost,
    ]
