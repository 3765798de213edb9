"""GPUs and their prices, what machines have cost, and the pool's members."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from flash.cli.output import console
from flash.cli.output.runs import gpus_of
from flash.core.machines import CLOUDS
from flash.core.wire import Total, Usage
from flash.core.wording import counted, dollars, duration

if TYPE_CHECKING:
    from flash.plan.gpus import Gpu
    from flash.providers.host.gpus import InstalledGpu
    from flash.providers.pool_protocol import PoolMember


def show_gpu_types(gpus: Sequence["Gpu"]) -> None:
    """`flash gpus`."""
    rows = [
        [gpu.name, gpu.memory_gib, gpu.tflops, gpu.bandwidth, *(_price(gpu.prices.get(cloud, {})) for cloud in CLOUDS)]
        for gpu in gpus
    ]
    console.print_table(["GPU", "GiB", "TFLOP/s", "GB/s", *CLOUDS], rows)
    console.note(
        "Dollars per GPU-hour (the highest, where machine sizes differ), and in brackets the GPUs per machine.\n"
        "These are list prices from 2026; a run pays the live price.",
        "dim",
    )


def show_usage(used: Usage, since: datetime | None) -> None:
    """`flash usage`."""
    if month := used.month:
        budget = "with no budget set" if month.budget_usd is None else f"of a budget of {dollars(month.budget_usd)}"
        serving = f" Of that, {dollars(month.serving_usd)} went on serving." if month.serving_usd else ""
        console.say(f"This month ({month.since:%B %Y}, UTC): {dollars(month.cost_usd)}, {budget}.{serving}")
    period = f"Since {since:%Y-%m-%d %H:%M} UTC" if since else "All time"
    machines = counted(used.machines, "machine")
    console.say(f"{period}: {dollars(used.cost_usd)} for {duration(used.seconds)} on {machines}.")
    if used.reconciled_usd:
        console.say(f"Of that, {dollars(used.reconciled_usd)} is from the clouds' own bills.")
    if used.machines:
        hosts = set(used.hosts)
        by_gpu = [[one.provider, gpus_of(one), *_totals(one)] for one in used.by_gpu]
        by_run = [[one.run, "serving" if one.run in hosts else "training", *_totals(one)] for one in used.by_run]
        console.say()
        console.print_table(["provider", "GPU", "machines", "time", "cost"], by_gpu)
        console.say()
        console.print_table(["run", "for", "machines", "time", "cost"], by_run)
    if not used.open_machines:
        return console.say("\nNo machine is active.")
    rows = [
        [one.name, one.provider, gpus_of(one), one.state, dollars(one.hourly_usd), dollars(one.cost_usd)]
        for one in used.open_machines
    ]
    console.say("\nActive machines:")
    console.print_table(["machine", "provider", "GPU", "state", "per hour", "so far"], rows)
    for one in used.open_machines:
        if one.kept_until:
            until = f"{one.kept_until.astimezone():%H:%M:%S}"
            console.say(f"{one.name} is kept warm for the next run until {until}, at the cost of {one.run}.")
        if one.problem:
            console.warn(f"{one.name}: {one.problem}")


def show_members(members: list["PoolMember"]) -> None:
    """`flash worker list`."""
    rows = []
    for one in members:
        load = [describe_gpus(one.cards), one.free_cards if one.cards else "-", len(one.machines)]
        heartbeat = f"{one.heard_at.astimezone():%b %d %H:%M:%S}"
        rows.append([one.name, one.state, *load, f"{one.hourly_usd:.2f}", heartbeat, one.key_id or "-"])
    headings = ["name", "state", "GPUs", "free", "runs", "$/GPU-hour", "last heartbeat", "key"]
    console.print_table(headings, rows, if_empty="No machine has joined. Run `flash worker join URL` on one.")


def describe_gpus(gpus: Sequence["InstalledGpu"]) -> str:
    """As in `2 x H100 (80 GiB)`."""
    kinds = Counter(f"{one.gpu} ({one.memory_gib:.0f} GiB)" for one in gpus)
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "CPU"


def _totals(total: Total) -> list[object]:
    return [total.machines, duration(total.seconds), dollars(total.cost_usd)]


def _price(by_count: dict[str, float]) -> str:
    return f"{max(by_count.values()):.2f} ({'/'.join(by_count)})" if by_count else "-"
