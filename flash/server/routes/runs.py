"""Submit, watch, cancel and resume runs."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from sqlalchemy import select
from sqlalchemy.orm import selectinload

from flash.core.events import Metrics
from flash.core.secrets import require_secrets
from flash.core.validate import parse_spec
from flash.core.wire import Allowance, Checkpoint, LogLine, LogPage, Run, Submission
from flash.server import lifecycle
from flash.server.admission import admit, find_a_place
from flash.server.demand import Demand
from flash.server.market import providers_of
from flash.server.quoting import complete_profile
from flash.server.routes.access import ThePlane, require_key
from flash.server.tables import AttemptRow, LogRow, RunRow, StepRow
from flash.server.views import find_run, view_checkpoints, view_lineage, view_run

LINES_PER_PAGE = 2000

router = APIRouter(prefix="/runs", dependencies=[Depends(require_key)])


@router.post("", status_code=201)
def submit_run(plane: ThePlane, submission: Submission) -> Run:
    spec, secrets = parse_spec(submission.spec), submission.runtime_secrets or {}
    require_secrets(spec.environment.secrets, secrets)
    spec, package = admit(plane, spec, submission.package)
    with plane.sessions.begin() as session:
        spec, _, teacher = view_lineage(session, spec)
    providers, profile = providers_of(plane, spec), complete_profile(spec, submission.profile, teacher)
    hf_token = None if providers == ["local"] else submission.hf_token
    demand, warnings = find_a_place(plane, Demand(spec, providers, profile, submission.device), teacher, hf_token)
    with plane.sessions.begin() as session:
        run = lifecycle.submit(session, demand, package, secrets, hf_token, now := plane.clock())
        for warning in warnings:
            lifecycle.log(session, run, "warning", warning)
        return view_run(run, now)


@router.get("")
def list_runs(plane: ThePlane) -> list[Run]:
    newest_first = select(RunRow).order_by(RunRow.created_at.desc())
    with plane.sessions.begin() as session:
        runs = session.scalars(newest_first.options(selectinload(RunRow.attempts).selectinload(AttemptRow.machine)))
        return [view_run(run, plane.clock()) for run in runs]


@router.get("/{run_id}")
def get_run(plane: ThePlane, run_id: str) -> Run:
    with plane.sessions.begin() as session:
        return view_run(find_run(session, run_id), plane.clock())


@router.get("/{run_id}/logs")
def get_logs(plane: ThePlane, run_id: str, offset: Annotated[int, Query(ge=0, lt=2**63)] = 0) -> LogPage:
    """The lines after `offset`. Pass the returned offset to read on."""
    after = select(LogRow).where(LogRow.run_id == run_id, LogRow.id > offset).order_by(LogRow.id)
    with plane.sessions.begin() as session:
        state = find_run(session, run_id).state
        rows = session.scalars(after.limit(LINES_PER_PAGE)).all()
        lines = [LogLine.model_validate(row, from_attributes=True) for row in rows]
        text = "".join(f"{line.text}\n" for line in lines)
        return LogPage(lines=lines, logs=text, offset=rows[-1].id if rows else offset, state=state)


@router.get("/{run_id}/metrics")
def get_metrics(plane: ThePlane, run_id: str) -> list[Metrics]:
    with plane.sessions.begin() as session:
        steps = select(StepRow).where(StepRow.run_id == find_run(session, run_id).id).order_by(StepRow.step)
        return [{"step": row.step, **row.metrics} for row in session.scalars(steps)]


@router.get("/{run_id}/checkpoints")
def get_checkpoints(plane: ThePlane, run_id: str) -> list[Checkpoint]:
    with plane.sessions.begin() as session:
        return view_checkpoints(find_run(session, run_id))


@router.post("/{run_id}/cancel")
def cancel_run(plane: ThePlane, run_id: str) -> Run:
    with plane.sessions.begin() as session:
        lifecycle.cancel(session, run := find_run(session, run_id), now := plane.clock())
        return view_run(run, now)


@router.post("/{run_id}/resume")
def resume_run(plane: ThePlane, run_id: str, allowance: Allowance | None = None) -> Run:
    with plane.sessions.begin() as session:
        lifecycle.resume(session, run := find_run(session, run_id), allowance or Allowance(), now := plane.clock())
        return view_run(run, now)
