"""What a run has produced: its log, metrics and checkpoints."""

from itertools import accumulate
from typing import Annotated

from fastapi import Path, Query, Response
from sqlalchemy import ColumnElement, func, select, true

from flash.core.errors import NotFoundError
from flash.core.events import Metrics
from flash.core.ids import CheckpointRef
from flash.core.wire import Checkpoint, LogLine, LogPage
from flash.server.api.auth import Reader, ThePlane, authenticated_router
from flash.server.api.pagination import PAGED, ThePage
from flash.server.api.routers.artifacts import GIVES_BYTES, Range, send
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import CheckpointRow, LogRow, StepRow
from flash.server.runs.views import find_checkpoint, find_run, view_checkpoint

LINES_PER_PAGE = 2000
# A page ends with the line that takes it past this.
CHARACTERS_PER_PAGE = 2**20

Offset = Annotated[int, Query(ge=0, lt=2**63, description="That of the page before.")]

router = authenticated_router("/runs")


@router.get("/{run_id}/logs")
def get_logs(
    plane: ThePlane,
    caller: Reader,
    run_id: str,
    offset: Offset = 0,
    last: Annotated[int | None, Query(ge=1, le=LINES_PER_PAGE, description="Skip all but this many.")] = None,
    brief: Annotated[bool, Query(description="Only the levels `warning` and `info`.")] = False,
) -> LogPage:
    """The lines after `offset`. Pass the returned offset to read on."""
    wanted = LogRow.level.in_(["warning", "info"]) if brief else LogRow.kind == "log"
    return _log_page(plane, caller.org, run_id, offset, wanted, last)


@router.get("/{run_id}/worker")
def get_worker_output(plane: ThePlane, caller: Reader, run_id: str, offset: Offset = 0) -> LogPage:
    """Of the log, only what the trainer's libraries and the environment printed."""
    return _log_page(plane, caller.org, run_id, offset, LogRow.level == "output")


@router.get("/{run_id}/metrics", response_model=list[Metrics], responses=PAGED)
def get_metrics(plane: ThePlane, caller: Reader, run_id: str, page: ThePage) -> Response:
    """The metrics of every step."""
    _require_run(plane, caller.org, run_id)
    steps = select(StepRow).where(StepRow.run_id == run_id)
    return page.answer(steps, [StepRow.step], lambda _, row: {"step": row.step, **row.metrics})


@router.get("/{run_id}/checkpoints", response_model=list[Checkpoint], responses=PAGED)
def get_checkpoints(
    plane: ThePlane,
    caller: Reader,
    run_id: str,
    page: ThePage,
    pruned: Annotated[bool, Query(description="Also those of which only the episodes are left.")] = False,
) -> Response:
    """The checkpoints, oldest first."""
    _require_run(plane, caller.org, run_id)
    saved = select(CheckpointRow).where(CheckpointRow.run_id == run_id, true() if pruned else ~CheckpointRow.pruned)
    return page.answer(saved, [CheckpointRow.step], lambda _, row: view_checkpoint(row))


@router.get("/{run_id}/checkpoints/{which}/{file}", **GIVES_BYTES)
def get_checkpoint_file(
    plane: ThePlane,
    caller: Reader,
    run_id: str,
    which: Annotated[str, Path(pattern=r"^(latest|final|best|step-[0-9]{1,10})$")],
    file: Annotated[str, Path(description="An adapter is `adapter_config.json` and `adapter_model.safetensors`.")],
    range: Range = None,
) -> Response:
    """Downloads one file of a checkpoint."""
    step = int(which.removeprefix("step-")) if which.startswith("step-") else None
    reference = CheckpointRef(run_id, step, final=which == "final", best=which == "best")
    with plane.reads.begin() as session:
        checkpoint = find_checkpoint(session, caller.org, reference)
    if file not in checkpoint.files:
        raise NotFoundError(f"{checkpoint.id} has no file `{file}`; it has {', '.join(checkpoint.files)}")
    return send(plane, checkpoint.files[file], range)


def _require_run(plane: ControlPlane, org: str, run_id: str) -> None:
    with plane.reads.begin() as session:
        find_run(session, org, run_id)


def _log_page(
    plane: ControlPlane, org: str, run_id: str, offset: int, wanted: ColumnElement[bool], last: int | None = None
) -> LogPage:
    after = select(LogRow).where(LogRow.run_id == run_id, LogRow.id > offset, wanted).order_by(LogRow.id)
    with plane.reads.begin() as session:
        state = find_run(session, org, run_id).state
        if last:
            newest_first = after.with_only_columns(LogRow.id).order_by(None).order_by(LogRow.id.desc())
            after = after.where(LogRow.id > (session.scalar(newest_first.offset(last).limit(1)) or 0))
        sizes = session.scalars(after.with_only_columns(func.length(LogRow.text)).limit(LINES_PER_PAGE)).all()
        fitting = sum(before <= CHARACTERS_PER_PAGE for before in accumulate(sizes[:-1], initial=0))
        rows = session.scalars(after.limit(fitting)).all()
        lines = [LogLine.model_validate(row, from_attributes=True) for row in rows]
        text = "".join(f"{line.text}\n" for line in lines)
        return LogPage(lines=lines, logs=text, offset=rows[-1].id if rows else offset, state=state)
