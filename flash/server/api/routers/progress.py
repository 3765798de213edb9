"""A run's curves, rollouts and comparisons, in a size that a page can show."""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import Annotated

from fastapi import Query, Response
from pydantic import StringConstraints
from pydantic_core import from_json
from sqlalchemy import ColumnElement, String, cast, func, select, true
from sqlalchemy.orm import Session

from flash.core.errors import NotFoundError
from flash.core.wire import EPISODES_FILE
from flash.results.comparison import MOST_RUNS, Comparison, compare
from flash.results.curves import Curves, Stretch, add_start, downsample, stride_for
from flash.results.rollouts import Rollouts, in_groups, read_step
from flash.server.api.auth import Reader, ThePlane, authenticated_router
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.db.tables.runs import AttemptRow, CheckpointRow, StepRow
from flash.server.runs.views import find_run, show_run

STEPS_AT_ONCE = 2048
MOST_STEP_BYTES = 64 * 2**20

OtherRuns = Annotated[
    list[Annotated[str, StringConstraints(pattern=r"^[!-~]{1,100}$")]],
    Query(alias="with", default_factory=list, max_length=MOST_RUNS - 1, description="Once for each other run."),
]

router = authenticated_router("/runs")


@router.get("/{run_id}/curves", response_model=Curves)
@with_concurrency_limit
def get_curves(
    plane: ThePlane,
    caller: Reader,
    run_id: str,
    points: Annotated[int, Query(ge=1, le=2000, description="The most for each metric.")] = 500,
    after: Annotated[int, Query(ge=0, lt=2**31, description="Rounded down to a multiple of the stride.")] = 0,
    sketch: Annotated[bool, Query(description="Read only each point's last step: quick, but blind to spikes.")] = False,
) -> Response:
    """Every metric, thinned. Each point has the mean, the lowest and the highest value of its steps."""
    with plane.reads.begin() as session:
        best = find_run(session, caller.org, run_id).best
        last = session.scalar(select(func.max(StepRow.step)).where(StepRow.run_id == run_id)) or 0
        attempt = session.scalar(select(func.max(AttemptRow.number)).where(AttemptRow.run_id == run_id)) or 0
        stride = stride_for(last, points)
        after -= after % stride
        wanted = StepRow.step.in_([*range(stride, last, stride), last]) if sketch else true()
        curves = downsample(_stretches(session, run_id, wanted & (StepRow.step > after), stride))
    if best and not after:
        add_start(curves, best["start"])
    answer = Curves(stride=stride, after=after, attempt=attempt, curves=curves)
    return Response(answer.model_dump_json(), media_type="application/json")


@router.get("/{run_id}/rollouts")
@with_concurrency_limit
def get_rollouts(
    plane: ThePlane,
    caller: Reader,
    run_id: str,
    step: Annotated[int | None, Query(ge=1, lt=2**31, description="By default, the last that is stored.")] = None,
) -> Rollouts:
    """The episodes of a GRPO or OPD step, in their groups. A checkpoint stores those since the one before it."""
    saved = select(CheckpointRow.step, CheckpointRow.files[EPISODES_FILE].as_string().label("digest"))
    saved = saved.where(CheckpointRow.run_id == run_id, saved.selected_columns.digest.is_not(None)).limit(1)
    with plane.reads.begin() as session:
        algorithm = find_run(session, caller.org, run_id).spec["algorithm"]
        last = session.execute(saved.order_by(CheckpointRow.step.desc())).first()
        if not last:
            return Rollouts(step=0, last_step=0, groups=[])
        step = step or last.step
        if step > last.step:
            raise NotFoundError(f"{run_id} has stored its episodes only up to step {last.step}")
        holder = session.execute(saved.where(CheckpointRow.step >= step).order_by(CheckpointRow.step)).one()
    with plane.artifacts.open(holder.digest) as file:
        groups = in_groups(read_step(file, step, MOST_STEP_BYTES), algorithm)
    return Rollouts(step=step, last_step=last.step, groups=groups)


@router.get("/{run_id}/comparison")
@with_concurrency_limit
def compare_runs(plane: ThePlane, caller: Reader, run_id: str, others: OtherRuns) -> Comparison:
    """Where the runs differ, and the paired difference of each two that were judged on the same cases."""
    with plane.reads.begin() as session:
        runs = [show_run(session, caller.org, one, plane.clock()) for one in dict.fromkeys([run_id, *others])]
    return compare(runs, plane.artifacts.open)


def _stretches(session: Session, run_id: str, wanted: ColumnElement[bool], stride: int) -> Iterator[Stretch]:
    """As text, so that a stretch is parsed in one call and not in one a step."""
    chosen = select(StepRow.step, cast(StepRow.metrics, String)).where(StepRow.run_id == run_id, wanted)
    rows = session.connection().execute(chosen.order_by(StepRow.step).execution_options(yield_per=STEPS_AT_ONCE))
    for _, stretch in groupby(chain.from_iterable(rows.partitions()), lambda row: (row[0] - 1) // stride):
        steps, texts = zip(*stretch, strict=True)
        yield Stretch(steps, from_json(f"[{','.join(texts)}]"))
