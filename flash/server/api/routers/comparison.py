"""Runs side by side."""

from typing import Annotated

from fastapi import Query
from pydantic import StringConstraints

from flash.results.comparison import MOST_RUNS, Comparison, compare
from flash.server.api.auth import Reader, ThePlane, gated_router
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.runs.views import show_run

OtherRuns = Annotated[
    list[Annotated[str, StringConstraints(pattern=r"^[!-~]{1,100}$")]],
    Query(alias="with", default_factory=list, max_length=MOST_RUNS - 1, description="Once for each other run."),
]

router = gated_router("/runs")


@router.get("/{run_id}/comparison")
@with_concurrency_limit
def compare_runs(plane: ThePlane, caller: Reader, run_id: str, others: OtherRuns) -> Comparison:
    """Where the runs differ, and the paired difference of each two that were judged on the same cases."""
    with plane.reads.begin() as session:
        runs = [show_run(session, caller.org, one, plane.clock()) for one in dict.fromkeys([run_id, *others])]
    return compare(runs, plane.artifacts.open)
