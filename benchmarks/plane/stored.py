"""Fills a server with runs: many that have ended, and some whose workers are still to report."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import func, insert, select, text

from flash.core.accounts import OPERATORS, Scope
from flash.core.machines import Offer, Placement
from flash.core.verdict import Case, Outcome
from flash.plan.catalog import MODELS
from flash.plan.estimate import estimated_profile
from flash.results.paired_test import paired_test
from flash.server.accounts.keys import find_org, hash_token, issue_key
from flash.server.control_plane import ControlPlane
from flash.server.db.columns import Base
from flash.server.db.tables.runs import AttemptRow, ChargeRow, CheckpointRow, LogRow, MachineRow, RunRow, StepRow
from flash.spec.validation import parse_spec

MODEL = "Qwen/Qwen3-4B"
RATE = 2.5
HISTORY = 10
METRICS = dict.fromkeys(["loss", "grad_norm", "learning_rate", "reward", "tokens", "seconds", "sampler_gap"], 1.2345)

_SPEC = parse_spec({"model": MODEL, "algorithm": "grpo", "environment": {"dataset": "rows.csv", "reward": "exact"}})
_CASE = Case(
    input="a question " * 20, expected="b", before=Outcome(score=0, answer="a"), after=Outcome(score=1, answer="b")
)
_VERDICT = paired_test("exact", [_CASE] * 50)
_OFFER = Offer(provider="runpod", gpu="H100 SXM", count=1, memory_gib=79.6, hourly_usd=RATE)
_RUN = {"spec": _SPEC.to_tables(), "package": "0" * 64, "providers": ["runpod"], "steps": 10**6}
_RUN |= {"profile": estimated_profile(_SPEC, MODELS[MODEL], None).model_dump(), "latest_metrics": METRICS}
_PLACEMENT = Placement(offer=_OFFER, disk_gb=60, step_seconds=5).model_dump()


def run_id(number: int) -> str:
    return f"run-{number * 2654435761 % 2**32:08x}"  # As scattered as real ones.


def token_of(number: int) -> str:
    return f"token-{number}"


def fill(plane: ControlPlane, ended: int, live: int) -> str:
    """The live runs are numbered from 0. All are one organisation's, which has a budget. Returns a key of it."""
    now = plane.clock()
    prefix = plane.machine_prefix
    with plane.sessions.begin() as session:
        assert not session.scalar(select(func.count()).select_from(RunRow)), "the database must be empty"
        find_org(session, OPERATORS).monthly_budget_usd = 10**9
        key = issue_key(session, OPERATORS, "benchmark", Scope.WRITE, now).key
    for first in reversed(range(0, live + ended, 2000)):
        tables: dict[type[Base], list[dict[str, Any]]] = defaultdict(list)
        for number in reversed(range(first, min(first + 2000, live + ended))):
            _add(tables, number, prefix, now, number < live)
        with plane.engine.begin() as connection:
            for table, rows in tables.items():
                connection.execute(insert(table), rows)
    if plane.engine.dialect.name == "postgresql":  # As autovacuum would have, over the months.
        with plane.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("VACUUM ANALYZE"))
            connection.execute(text("CHECKPOINT"))
    return key


def _add(
    tables: dict[type[Base], list[dict[str, Any]]], number: int, prefix: str, now: datetime, is_live: bool
) -> None:
    run = run_id(number)
    name = f"{prefix}{run_id(number)}-1-0000"
    began = now - (timedelta(seconds=number) if is_live else timedelta(minutes=5 * number))
    ended = None if is_live else began + timedelta(hours=1)
    end = {"reason": None if is_live else "completed", "ended_at": ended}
    verdict = _VERDICT.model_dump() if _VERDICT and not is_live else None
    tables[RunRow].append(
        _RUN | end | {"id": run, "state": "running" if is_live else "done", "created_at": began, "verdict": verdict}
    )
    attempt = {"id": number + 1, "run_id": run, "number": 1, "token_hash": hash_token(token_of(number)), "from_step": 0}
    times = {"started_at": began, "heard_at": ended or now}
    tables[AttemptRow].append(attempt | end | times | {"state": "running" if is_live else "ended"})
    machine = {
        "name": name,
        "attempt_id": number + 1,
        "provider": "runpod",
        "hourly_usd": RATE,
        "placement": _PLACEMENT,
    }
    state = {"state": "up" if is_live else "gone", "created_at": began, "cost_usd": None if is_live else RATE}
    tables[MachineRow].append(machine | end | state)
    tables[ChargeRow].append(
        {"machine_name": name, "instance": name, "hourly_usd": RATE, "began_at": began, "ended_at": ended}
    )
    if not is_live:
        tables[CheckpointRow].append({"run_id": run, "step": HISTORY, "final": True, "files": {"weights": "0" * 64}})
        tables[StepRow] += ({"run_id": run, "step": step + 1, "metrics": METRICS} for step in range(HISTORY))
        tables[LogRow] += ({"run_id": run, "level": "info", "text": f"line {line} " * 10} for line in range(HISTORY))
