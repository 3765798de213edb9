"""Rows as the API shows them."""

from datetime import datetime
from typing import Any

from sqlalchemy.orm import Session

from flash.core.errors import NotFoundError
from flash.core.ids import CheckpointRef
from flash.core.lineage import Lineage, pick_checkpoint, trace_lineage
from flash.core.spec import RunSpec
from flash.core.states import MachineState, RunState
from flash.core.validate import parse_spec
from flash.core.wire import Assignment, Attempt, Checkpoint, Run
from flash.server import ledger
from flash.server.tables import AttemptRow, RunRow


def find_run(session: Session, run_id: str) -> RunRow:
    run = session.get(RunRow, run_id)
    if run is None:
        raise NotFoundError(f"there is no run `{run_id}`; `flash runs list` shows the ids")
    return run


def view_run(run: RunRow, now: datetime) -> Run:
    attempts = [_view_attempt(attempt, now) for attempt in run.attempts]
    derived = {
        "model": run.spec["model"],
        "algorithm": run.spec["algorithm"],
        "cost_usd": sum(attempt.cost_usd for attempt in attempts),
        "attempts": attempts,
        "waiting": _waiting(run),
    }
    return Run(**{name: getattr(run, name) for name in Run.model_fields if name not in derived}, **derived)


def view_checkpoints(run: RunRow) -> list[Checkpoint]:
    return [
        Checkpoint(
            id=f"{run.id}/step-{row.step}",
            step=row.step,
            final=row.final,
            model=run.spec["model"],
            revision=run.spec.get("revision"),
            files=row.files,
            created_at=row.created_at,
        )
        for row in run.checkpoints
    ]


def view_lineage(session: Session, spec: RunSpec) -> Lineage:
    def find(reference: CheckpointRef) -> Checkpoint:
        return pick_checkpoint(reference, view_checkpoints(find_run(session, reference.run)))

    return trace_lineage(spec, find)


def view_assignment(session: Session, attempt: AttemptRow, planes_hf_token: str | None) -> Assignment:
    run = attempt.run
    _, init, teacher = view_lineage(session, parse_spec(run.spec))
    resume = next((checkpoint for checkpoint in view_checkpoints(run) if checkpoint.step == attempt.from_step), None)
    checkpoints: dict[str, Any] = {"resume": resume, "init": init, "teacher": teacher}
    secrets = {row.name: row.value for row in run.secrets}
    assignment = Assignment(
        run=run.id, submitted_at=run.created_at, spec=run.spec, package=run.package, secrets=secrets, **checkpoints
    )
    if placed := attempt.machine.placed:
        assignment.cards, assignment.sharded, assignment.shrink = placed.offer.count, placed.sharded, placed.shrink
    if attempt.machine.provider != "local":  # A local worker inherits it.
        assignment.hf_token = run.hf_token or planes_hf_token
    return assignment


def _waiting(run: RunRow) -> str | None:
    if run.state is not RunState.QUEUED:
        return None
    if run.attempts and (machine := run.attempts[-1].machine).state is not MachineState.GONE:
        return "its last machine is not yet confirmed gone" + (f" ({machine.problem})" if machine.problem else "")
    return run.waiting


def _view_attempt(attempt: AttemptRow, now: datetime) -> Attempt:
    bill = ledger.bill(attempt.machine, now).model_dump()
    return Attempt(**{name: getattr(attempt, name) for name in Attempt.model_fields if name not in bill}, **bill)
