"""Rows as the API shows them."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Row, bindparam, func, join, select
from sqlalchemy.orm import Session, joinedload, object_session

from flash.core.errors import NotFoundError
from flash.core.ids import CheckpointRef
from flash.core.machines import PROVIDERS
from flash.core.states import MachineState, RunState
from flash.core.sweep import Sweep
from flash.core.wire import Assignment, Attempt, Checkpoint, JobKind, Recovery, Run, TrialAssignment
from flash.server.artifacts import references
from flash.server.billing import ledger
from flash.server.billing.caps import Budget, caps_of
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import AttemptRow, ChargeRow, CheckpointRow, MachineRow, RunRow
from flash.server.placement.readiness import Models
from flash.server.runs.failure_advice import has_recovery, recovery_of
from flash.spec.algorithms import objective_of
from flash.spec.jobs import InferenceSpec, job_spec, stored_job
from flash.spec.lineage import Lineage, pick_checkpoint, trace_lineage
from flash.spec.schema import RunSpec

T = TypeVar("T")

_WHOLE_RUN = (
    select(RunRow)
    .where(RunRow.id == bindparam("run"), RunRow.org == bindparam("org"), RunRow.deleted_at.is_(None))
    .options(joinedload(RunRow.attempts).joinedload(AttemptRow.machine).joinedload(MachineRow.charges))
)
_RUN_FIELDS = tuple(Run.model_fields)
_ATTEMPT_FIELDS = tuple(Attempt.model_fields)
# What a view reads of each table.
_COLUMNS = {
    AttemptRow: ["id", "run_id", *(name for name in _ATTEMPT_FIELDS if name in AttemptRow.__table__.c)],
    MachineRow: ["provider", "hourly_usd", "state", "problem", "placement", "billing_seconds", "is_reconciled"],
    ChargeRow: ChargeRow.__table__.c.keys(),
}
_PARTS_OF_RUNS = (
    select(*(table.__table__.c[name] for table, names in _COLUMNS.items() for name in names))
    .select_from(join(AttemptRow, MachineRow).outerjoin(ChargeRow))
    .where(AttemptRow.run_id.in_(bindparam("runs", expanding=True)))
    .order_by(AttemptRow.number, ChargeRow.id)
)
_NEEDED = (*_RUN_FIELDS, "org", "allowance", "counted_from")
_SHOWN = (one for one in RunRow.__table__.c if one.key in _NEEDED)
_SAVED_STEPS = (
    select(CheckpointRow.run_id, func.max(CheckpointRow.step).label("step"))
    .where(CheckpointRow.run_id.in_(bindparam("runs", expanding=True)))
    .group_by(CheckpointRow.run_id)
)
# What stands for the algorithm of a job that trains nothing.
_COMMANDS = {JobKind.SERVING: "serve", JobKind.EVALUATION: "eval", JobKind.PREDICTION: "predict"}
SHOWN_RUNS = select(*_SHOWN).where(RunRow.deleted_at.is_(None), RunRow.kind != JobKind.SERVING)


def find_run(session: Session, org: str, run_id: str, lock: bool = False) -> RunRow:
    """The organisation's run. Another's is answered as one that does not exist."""
    own = select(RunRow).where(RunRow.id == run_id, RunRow.org == org)
    run = session.scalar(own.with_for_update(key_share=True) if lock else own)
    if run is None:
        raise NotFoundError(f"there is no run `{run_id}`; `flash runs list` shows the ids")
    if run.deleted_at:
        raise NotFoundError(f"{run_id} was deleted; only its bill is left, in `flash usage`")
    return run


def show_run(session: Session, org: str, run_id: str, now: datetime) -> Run:
    """Finds a run and shows it in one query, since it is what users ask for most."""
    run = session.scalars(_WHOLE_RUN, {"org": org, "run": run_id}).unique().first()
    return view_run(run or find_run(session, org, run_id), now)


def view_runs(session: Session, rows: Sequence[Row[Any]], now: datetime) -> list[Run]:
    """A page of rows from SHOWN_RUNS, with one more query for their attempts, machines and charges."""
    runs = {row.id: _read_only(RunRow, row._fields, row, attempts=[]) for row in rows}
    for row in session.execute(_PARTS_OF_RUNS, {"runs": list(runs)}).all():
        values = iter(row)
        attempt = _read_only(AttemptRow, _COLUMNS[AttemptRow], values)
        machine = _read_only(MachineRow, _COLUMNS[MachineRow], values, charges=[])
        charge = _read_only(ChargeRow, _COLUMNS[ChargeRow], values)
        attempts = runs[attempt.run_id].attempts
        if not attempts or attempts[-1].id != attempt.id:
            vars(attempt)["machine"] = machine
            attempts.append(attempt)
        if charge.id is not None:
            attempts[-1].machine.charges.append(charge)
    return _view_all(session, list(runs.values()), now)


def _read_only(table: type[T], names: Iterable[str], values: Iterable[Any], **related: Any) -> T:
    """A typed row that no session tracks. Loading through the ORM would make a list about a third slower."""
    row = table.__new__(table)
    vars(row).update(zip(names, values, strict=False), **related)
    return row


def view_run(run: RunRow, now: datetime) -> Run:
    """A run as the API shows it."""
    session = object_session(run)
    assert session
    return _view_all(session, [run], now)[0]


def _view_all(session: Session, runs: Sequence[RunRow], now: datetime) -> list[Run]:
    stopped = [run for run in runs if has_recovery(run)]
    found = session.execute(_SAVED_STEPS, {"runs": [run.id for run in stopped]}).all() if stopped else []
    saved_steps = {row.run_id: row.step for row in found}
    recoveries = {run.id: recovery_of(session, run, saved_steps.get(run.id, 0), now) for run in stopped}
    return [_view_run(run, recoveries.get(run.id), now) for run in runs]


def _view_run(run: RunRow, recovery: Recovery | None, now: datetime) -> Run:
    attempts = [_view_attempt(attempt, now) for attempt in run.attempts]
    algorithm = _COMMANDS.get(run.kind) or run.spec["algorithm"]
    derived = {
        "model": run.spec["model"],
        "algorithm": algorithm,
        "objective": objective_of(algorithm),
        "package": run.package or None,
        "cost_usd": sum(attempt.cost_usd + attempt.teacher_usd + attempt.judge_usd for attempt in attempts),
        "teacher_usd": sum(attempt.teacher_usd for attempt in attempts),
        "judge_usd": sum(attempt.judge_usd for attempt in attempts),
        "caps": caps_of(run, now),
        "attempts": attempts,
        "waiting": _waiting(run),
        "machine_problem": _machine_problem(run),
        "recovery": recovery,
    }
    return Run(**{name: getattr(run, name) for name in _RUN_FIELDS if name not in derived}, **derived)


def view_checkpoint(row: CheckpointRow) -> Checkpoint:
    """A checkpoint as the API shows it."""
    stored = {name: getattr(row, name) for name in ("step", "final", "files", "created_at", "pruned")}
    spec = row.run.spec
    stored["chat_template"] = spec.get("chat_template")
    published = (row.run.profile or {}).get("model", {}).get("quantization")
    asked = spec.get("train", {}).get("quantization", "none")
    stored["quantization"] = published if published in ("fp8", "mxfp4") else asked
    stored["best"] = (row.run.best or {}).get("step") == row.step
    return Checkpoint(id=f"{row.run_id}/step-{row.step}", model=spec["model"], revision=spec.get("revision"), **stored)


def find_checkpoint(session: Session, org: str, reference: CheckpointRef) -> Checkpoint:
    """The organisation's checkpoint that a reference names."""
    run = find_run(session, org, reference.run)
    if run.sweep:
        raise Sweep.model_validate(run.sweep).refusal(run.id)
    return pick_checkpoint(reference, [view_checkpoint(row) for row in run.checkpoints])


def view_lineage(session: Session, org: str, spec: RunSpec) -> Lineage:
    """The spec, with the checkpoints that it starts from and is taught by."""
    return trace_lineage(spec, partial(find_checkpoint, session, org))


def view_adapters(session: Session, org: str, spec: RunSpec) -> tuple[RunSpec, list[Checkpoint]]:
    """The spec with the models that answer in it pinned, and the checkpoints among them. A run has none."""
    return spec.resolved(partial(find_checkpoint, session, org)) if isinstance(spec, InferenceSpec) else (spec, [])


def view_assignment(session: Session, plane: ControlPlane, attempt: AttemptRow) -> Assignment:
    """All that the attempt's worker needs, with the secrets decrypted."""
    run = attempt.run
    placed = attempt.machine.placed
    assignment = Assignment(
        run=run.id,
        kind=run.kind,
        org=run.org,
        submitted_at=run.created_at,
        spec=run.spec,
        folders=run.folders,
        secrets={row.name: plane.vault.open(row.value) for row in run.secrets},
        cards=placed.offer.count,
        nodes=placed.offer.nodes,
        sharded=placed.sharded,
        shrink=placed.shrink,
    )
    if not PROVIDERS[attempt.machine.provider].is_local:  # A local worker inherits it.
        assignment.hf_token = hub_token_of(plane, run)
    if run.kind is not JobKind.SERVING:
        spec, assignment.init, assignment.teacher = view_lineage(session, run.org, stored_job(run.kind, run.spec))
        _, assignment.adapters = view_adapters(session, run.org, spec)
        checkpoints = [view_checkpoint(row) for row in run.checkpoints]
        assignment.package = run.package
        assignment.rows_done = (run.prediction or {}).get("done", 0)
        assignment.rows = references.held_by(session, run.org, f"{run.id}/rows")
        assignment.adapts_experts = run.adapts_experts
        assignment.resume = next((one for one in checkpoints if one.step == attempt.from_step), None)
        assignment.best = next((one for one in checkpoints if one.best), None)
        assignment.sweep = Sweep.model_validate(run.sweep) if run.sweep else None
        assignment.trials = [_view_trial(trial) for trial in run.trials]
        if spec.api_urls:
            assignment.purse = Budget.of(run, plane.clock()).remaining(attempt.machine.hourly_usd)
    return assignment


def _view_trial(trial: RunRow) -> TrialAssignment:
    checkpoints = [view_checkpoint(row) for row in trial.checkpoints]
    best = next((one for one in checkpoints if one.best), None)
    return TrialAssignment(run=trial.id, spec=trial.spec, resume=checkpoints[-1] if checkpoints else None, best=best)


def models_of(session: Session, plane: ControlPlane, run: RunRow) -> Models:
    """The models that a stored job's worker must be able to download."""
    spec = job_spec(run.kind, run.spec)
    teacher = None
    if isinstance(spec, RunSpec):
        spec, _, teacher = view_lineage(session, run.org, spec)
    return Models(spec, teacher, hub_token_of(plane, run), run.folders)


def hub_token_of(plane: ControlPlane, run: RunRow) -> str | None:
    """The Hugging Face token that the run's worker gets."""
    return plane.hub_token(run.org, run.hf_token and plane.vault.open(run.hf_token))


def _waiting(run: RunRow) -> str | None:
    if run.state is not RunState.QUEUED:
        return None
    machine = run.attempts[-1].machine if run.attempts else None
    if machine and machine.state is not MachineState.GONE:
        return "its last machine is not yet confirmed gone" + (f" ({machine.problem})" if machine.problem else "")
    return run.waiting


def _machine_problem(run: RunRow) -> str | None:
    machine = run.attempts[-1].machine if run.attempts and run.state is not RunState.QUEUED else None
    return machine.problem if machine and machine.state is not MachineState.GONE else None


def _view_attempt(attempt: AttemptRow, now: datetime) -> Attempt:
    bill = ledger.bill(attempt.machine, now).model_dump()
    placed = attempt.machine.placement
    bill |= {"quoted_usd": placed.get("total_usd"), "quoted_seconds": placed.get("seconds")}
    return Attempt(**{name: getattr(attempt, name) for name in _ATTEMPT_FIELDS if name not in bill}, **bill)
