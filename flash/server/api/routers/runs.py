"""Submit, find, cancel, resume and delete runs."""

from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import Header, Query, Response
from sqlalchemy.exc import OperationalError

from flash.core.machines import only_local
from flash.core.states import RunState
from flash.core.wire import JobKind, Resumption, Run, Submission
from flash.server.accounts.keys import find_project
from flash.server.api.auth import Reader, ThePlane, Writer, authenticated_router
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.api.pagination import PAGED, ThePage
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import RunRow
from flash.server.runs import lifecycle, retention
from flash.server.runs.submission import submit
from flash.server.runs.views import SHOWN_RUNS, find_run, show_run, view_run, view_runs

IdempotencyKey = Annotated[
    str | None,
    Header(pattern=r"^[ -~]{1,255}$", description="A repeated submission with the same key returns the first run."),
]

router = authenticated_router("/runs")


@router.post("", status_code=201)
@with_concurrency_limit
def submit_run(
    plane: ThePlane, caller: Writer, submission: Submission, response: Response, idempotency_key: IdempotencyKey = None
) -> Run:
    """Checks a training run, and queues it."""
    return answer_submission(plane, caller.org, submission, response, idempotency_key, JobKind.TRAINING)


def answer_submission(
    plane: ControlPlane, org: str, submission: Submission, response: Response, key: str | None, kind: JobKind
) -> Run:
    """Submits a job of any kind, and marks a repeat."""
    run, is_repeated = submit(plane, org, submission, key, kind)
    if is_repeated:
        response.headers["Idempotent-Replayed"] = "true"
    return run


@router.get("", response_model=list[Run], responses=PAGED)
def list_runs(
    plane: ThePlane,
    caller: Reader,
    page: ThePage,
    project: Annotated[str | None, Query(description="A name or an id.")] = None,
    state: RunState | None = None,
) -> Response:
    """The training runs and the other jobs that users have submitted, newest first."""
    runs = SHOWN_RUNS.where(RunRow.org == caller.org)
    if project:
        with plane.reads.begin() as session:
            found = find_project(session, caller.org, project)
            runs = runs.where(RunRow.project == (found.name if found else project))
    runs = runs.where(RunRow.state == state) if state else runs
    order = [RunRow.created_at, RunRow.id]
    return page.answer_columns(runs, order, partial(view_runs, now=plane.clock()), newest_first=True)


@router.get("/{run_id}")
def get_run(plane: ThePlane, caller: Reader, run_id: str) -> Run:
    """A run's state, attempts and results."""
    with plane.reads.begin() as session:
        return show_run(session, caller.org, run_id, plane.clock())


@router.post("/{run_id}/cancel")
def cancel_run(plane: ThePlane, caller: Writer, run_id: str) -> Run:
    """Stops a run. Its worker first saves the step that it is on."""
    with plane.sessions.begin() as session:
        run = find_run(session, caller.org, run_id, lock=True)
        now = plane.clock()
        lifecycle.cancel(session, run, now)
        return view_run(run, now)


@router.post("/{run_id}/lease")
def renew_lease(plane: ThePlane, caller: Writer, run_id: str) -> Run:
    """Starts or renews a lease: the run is cancelled unless this is called again within two minutes."""
    with plane.sessions.begin() as session:
        run = find_run(session, caller.org, run_id, lock=True)
        now = plane.clock()
        if not run.state.ended:
            run.followed_at = now
        return view_run(run, now)


@router.post("/{run_id}/resume")
def resume_run(plane: ThePlane, caller: Writer, run_id: str, asked: Resumption | None = None) -> Run:
    """Queues a failed or cancelled run again, from its latest checkpoint."""
    with plane.sessions.begin() as session:
        run = find_run(session, caller.org, run_id, lock=True)
        now = plane.clock()
        lifecycle.resume(session, run, asked or Resumption(), now)
        run.followed_at = now if asked and asked.lease else None
        if asked and asked.hf_token and not only_local(run.providers):
            run.hf_token = plane.vault.seal(asked.hf_token)
        return view_run(run, now)


@router.delete("/{run_id}", status_code=204)
def delete_run(plane: ThePlane, caller: Writer, run_id: str) -> None:
    """Removes its checkpoints, samples, metrics, log and inputs. Its bill stays in `/usage`."""
    with plane.sessions.begin() as session:
        retention.delete_run(session, find_run(session, caller.org, run_id, lock=True), plane.clock())
    with suppress(OperationalError):  # The run is deleted by now, and garbage collection finishes this.
        retention.erase_history(plane, run_id)
