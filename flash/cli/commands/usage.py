"""`flash usage`."""

from typing import TYPE_CHECKING, Annotated

import typer

from flash.cli.options import Json

if TYPE_CHECKING:
    from flash.core.wire import Month

Since = Annotated[
    str | None,
    typer.Option(metavar="DATE", help="Count from this date or time, as 2026-12-01. Without an offset it is in UTC."),
]


def usage(since: Since = None, json: Json = False) -> None:
    """Show what machines have cost, this month and in all, and which are open now."""
    from datetime import UTC, datetime

    from flash.cli.connection import connect
    from flash.cli.output import console
    from flash.cli.output.summary import shape_of
    from flash.core.errors import InputError
    from flash.core.wire import Total
    from flash.core.wording import counted, dollars, duration

    try:
        start = None if since is None else datetime.fromisoformat(since)
        start = start and start.replace(tzinfo=start.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InputError(f"--since: `{since}` is not a date; write it as 2026-12-01 or 2026-12-01T09:30") from None
    used = connect().usage(start)
    if json:
        console.print_json(used)
        return
    if used.month:
        console.say(_describe_month(used.month))
    period = f"Since {start:%Y-%m-%d %H:%M} UTC" if start else "All time"
    machines = counted(used.machines, "machine")
    console.say(f"{period}: {dollars(used.cost_usd)} for {duration(used.seconds)} on {machines}.")
    hosts = set(used.hosts)
    tables: dict[tuple[str, ...], list[tuple[tuple[str, ...], Total]]] = {
        ("provider", "gpu"): [((one.provider, shape_of(one)), one) for one in used.by_gpu],
        ("run", "for"): [((one.run, "serving" if one.run in hosts else "training"), one) for one in used.by_run],
    }
    for headings, totals in tables.items() if used.machines else ():
        console.say()
        rows = [[*names, one.machines, duration(one.seconds), dollars(one.cost_usd)] for names, one in totals]
        console.print_table([*headings, "machines", "time", "cost"], rows)
    console.say("\nOpen now:" if used.open_machines else "\nNo machine is open.")
    if used.open_machines:
        rows = [
            [one.name, one.provider, shape_of(one), one.state, dollars(one.hourly_usd), dollars(one.cost_usd)]
            for one in used.open_machines
        ]
        console.print_table(["machine", "provider", "gpu", "state", "an hour", "so far"], rows)
    for one in used.open_machines:
        if one.kept_until:
            until = f"{one.kept_until.astimezone():%H:%M:%S}"
            console.say(f"{one.name} waits for the next run until {until}, at the cost of {one.run}.")
        if one.problem:
            console.warn(f"{one.name}: {one.problem}")


def _describe_month(month: "Month") -> str:
    from flash.core.wording import dollars

    budget = "with no budget set" if month.budget_usd is None else f"of a budget of {dollars(month.budget_usd)}"
    serving = f" Of that, {dollars(month.serving_usd)} went on serving." if month.serving_usd else ""
    return f"This month ({month.since:%B %Y}, UTC): {dollars(month.cost_usd)}, {budget}.{serving}"
