"""`flash doctor --live`: trains one step on a cloud's cheapest machine, and says which assumptions held."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from flash.cli.connection import connect
from flash.cli.follow import pause, show_line
from flash.cli.lease import cancelled_on_exit
from flash.cli.preflight.doctor import check_server
from flash.client import Client
from flash.client.login import shared_url
from flash.common.scratch import scratch_folder
from flash.core.checkup import Check, Checkup
from flash.core.errors import InputError
from flash.core.machines import CLOUDS
from flash.core.quote import Quote
from flash.core.states import AttemptState, RunState
from flash.core.wire import ADAPTER_FILES, OpenMachine, Run
from flash.core.wording import dollars, duration
from flash.plan.timeline import BOOT_SECONDS
from flash.spec.validation import parse_spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [{"input": "Say yes.", "output": "yes"}, {"input": "Say no.", "output": "no"}]
# The cap pays for this long on the quoted machine, which leaves room for a slow download of the image.
CAP_SECONDS = 20 * 60
STOCK_SECONDS = 120
END_SECONDS = 300
PRICE_TOLERANCE = 1.25


class LiveCheckup(Checkup):
    """With the run that was made for it, if it got that far."""

    run: str | None = None
    cost_usd: float = 0.0


def check_live(provider: str, confirm: Callable[[str], None]) -> LiveCheckup:
    """`confirm` is given the price before anything is rented, and raises to decline it."""
    if provider not in CLOUDS:
        raise InputError(f"--live: `{provider}` is not a cloud; name one of {', '.join(CLOUDS)}")
    with scratch_folder() as folder:
        tables = _write_task(folder, provider)
        checks = check_server(shared_url(), parse_spec(tables), billing=True).needed_checks
        if any(check.status == "failed" for check in checks):
            return LiveCheckup(ok=False, providers=[provider], checks=checks)
        client = connect()
        quote = client.quote(tables)
        cap = math.ceil(quote.hourly_usd * CAP_SECONDS / 36) / 100
        confirm(
            f"This rents the cheapest machine at {provider} (listed: {quote.gpu}, {dollars(quote.hourly_usd)} an hour) "
            f"for one step: about {dollars(quote.total_usd or cap)}, and capped at {dollars(cap)}."
        )
        tables["gpu"]["max_cost_usd"] = cap
        run_id = client.submit(tables, lease=True).id
    with cancelled_on_exit(client, run_id):
        boot_seconds = _follow_one_attempt(client, run_id)
    left = _wait_for_the_end(client, run_id)
    run = client.run(run_id)
    checks += _findings(client, run, quote, boot_seconds, left)
    return LiveCheckup(**dict(Checkup.of(checks, [provider])), run=run.id, cost_usd=run.cost_usd)


def _write_task(folder: Path, provider: str) -> dict[str, Any]:
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in ROWS), encoding="utf-8")
    return {
        "model": MODEL,
        "algorithm": "sft",
        "environment": {"dataset": str(rows)},
        "train": {"max_steps": 1, "batch_size": len(ROWS), "eval_examples": 0},
        "gpu": {"provider": provider},
    }


def _follow_one_attempt(client: Client, run_id: str) -> float | None:
    """The seconds until its worker reported, if it did. A retry is cancelled: the first failure is the finding."""
    began = time.monotonic()
    launched = None
    boot_seconds = None
    offset = 0
    while True:
        run = client.run(run_id)
        lines, offset = client.log(run_id, offset)
        for line in lines:
            show_line(line)
        first = run.attempts[0] if run.attempts else None
        now = time.monotonic()
        launched = (launched or now) if first else None
        if launched and boot_seconds is None and (run.step or (first and first.state is AttemptState.RUNNING)):
            boot_seconds = now - launched
        if run.is_settled:
            return boot_seconds
        is_over = first.state is AttemptState.ENDED if first else now - began > STOCK_SECONDS
        if is_over and not run.state.ended:
            client.cancel(run_id)
        pause(client)


def _wait_for_the_end(client: Client, run_id: str) -> list[OpenMachine]:
    """Its machines that the cloud still lists after that."""
    deadline = time.monotonic() + END_SECONDS
    while True:
        left = [machine for machine in client.usage().open_machines if machine.run == run_id]
        if not left or time.monotonic() > deadline:
            return left
        pause(client)


def _findings(
    client: Client, run: Run, quote: Quote, boot_seconds: float | None, left: list[OpenMachine]
) -> list[Check]:
    log = f"see `flash runs log {run.id}`"
    if not run.attempts:
        return [_check("launch", "failed", run.message or f"no machine within {duration(STOCK_SECONDS)}", log)]
    first = run.attempts[0]
    cause = first.message or f"the attempt ended as {first.reason}"
    is_as_listed = first.hourly_usd <= PRICE_TOLERANCE * quote.hourly_usd
    price = f"{dollars(first.hourly_usd)} an hour, against a list price of {dollars(quote.hourly_usd)}"
    checks = [
        _check("launch", "ok", f"{first.provider} was asked for {first.count} x {first.gpu}, and did not refuse"),
        _check("price", "ok" if is_as_listed else "warning", price),
    ]
    if boot_seconds is None:
        checks.append(_check("boot", "failed", f"no worker was heard from: {cause}", log))
    else:
        boot = f"its worker reached the server after {duration(boot_seconds)}; quotes assume {duration(BOOT_SECONDS)}"
        checks.append(_check("boot", "ok" if boot_seconds <= BOOT_SECONDS else "warning", boot))
        checks += _check_training(client, run, f"{cause}; {log}")
    if left:
        problems = "; ".join(f"{machine.name}: {machine.problem or 'it is still listed'}" for machine in left)
        checks.append(_check("termination", "failed", problems, "end it in the cloud's console: it may be billing"))
    else:
        checks.append(_check("termination", "ok", f"{first.provider} no longer lists the machine"))
    cap = run.caps.max_cost_usd or 0
    cost = f"{dollars(run.cost_usd)} at the listed rate, of a cap of {dollars(cap)}"
    return [
        *checks,
        _check("cost", "ok" if run.cost_usd <= cap else "failed", cost),
        _check("not tried", "off", "vLLM, spot machines, and what a machine does while the server is away"),
    ]


def _check_training(client: Client, run: Run, cause: str) -> list[Check]:
    if not run.step:
        return [_check("step", "failed", cause)]
    step = _check("step", "ok", "the machine got the model, and took a training step")
    if run.state is RunState.DONE and set(ADAPTER_FILES) <= client.checkpoint(run.id).files.keys():
        return [step, _check("upload", "ok", "its adapter reached the server")]
    return [step, _check("upload", "failed", cause)]


def _check(subject: str, status: Literal["ok", "off", "warning", "failed"], detail: str, advice: str = "") -> Check:
    return Check(subject=subject, status=status, detail=detail, advice=advice)
