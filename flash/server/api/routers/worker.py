"""What a worker calls. It opens every connection itself."""

import asyncio
from typing import Annotated

from anyio import to_thread
from fastapi import Depends, Request, Response

from flash import __version__
from flash.common.caches import CACHE_LIMITS
from flash.core.deployments import SERVED_FILES
from flash.core.errors import DiskFullError, NotFoundError, RefusedError
from flash.core.events import Report, ReportReply
from flash.core.gang import CheckIn, GangState
from flash.core.states import Reason
from flash.core.wire import Assignment, NextAttempt
from flash.server.accounts.keys import hash_token
from flash.server.accounts.worker_tokens import attempt_of
from flash.server.api.auth import Authenticator, ReportingWorker, ThePlane, TheWorker, authenticated_router
from flash.server.api.body import body_blocks
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.api.routers.artifacts import GIVES_BYTES, LARGEST_ARTIFACT, TAKES_BYTES, DigestInPath, Range, send
from flash.server.artifacts import compile_caches, references
from flash.server.control_plane import ControlPlane
from flash.server.deployments.heartbeat import desired_adapters
from flash.server.runs import gangs, history, lifecycle, warm_pool
from flash.server.runs.report_batcher import ReportBatcher
from flash.server.runs.views import view_assignment

_NO_CACHE = {204: {"description": "There is none, or this attempt must not use it."}}

router = authenticated_router("/worker")


class NextAttemptAuth(Authenticator):
    """Accepts the token of a live attempt, or of the one that a machine in the warm pool waits for."""

    access = "worker"

    def admit(self, plane: ControlPlane, token: str) -> NextAttempt:
        hashed = hash_token(token)
        with plane.reads.begin() as session:
            answer = warm_pool.next_attempt(session, hashed, plane.clock())
        if not answer.is_ready:
            warm_pool.note_poll(plane, hashed)
        return answer


def require_same_version(plane: ThePlane, worker: TheWorker, request: Request) -> None:
    """Ends the attempt of another version's worker, which would misread its work. The run gets a new machine."""
    program, _, version = request.headers.get("User-Agent", "").partition("/")
    if program == "flash" and version != __version__:
        message = f"its worker has Flash {version[:40]} and the server has {__version__}; workers must match the server"
        with plane.sessions.begin() as session:
            lifecycle.end_attempt(session, attempt_of(session, worker), Reason.LAUNCH_FAILED, message, plane.clock())
        raise RefusedError(f"this attempt is over: {message}")


@router.get("/assignment", dependencies=[Depends(require_same_version)])
def get_assignment(plane: ThePlane, worker: TheWorker) -> Assignment:
    """All that the worker needs for its attempt."""
    with plane.reads.begin() as session:
        return view_assignment(session, plane, attempt_of(session, worker, lock=False))


@router.post("/polls")
async def post_worker_poll(answer: Annotated[NextAttempt, Depends(NextAttemptAuth("worker"))]) -> NextAttempt:
    """A worker has cleared its machine, and asks whether its new token opens an attempt yet."""
    return answer


@router.post("/reports")
async def post_report(request: Request, worker: ReportingWorker, report: Report) -> ReportReply:
    """A worker's heartbeat, with its new events. The answer says whether to stop."""
    batcher: ReportBatcher = request.app.state.report_batcher
    try:
        reply = await asyncio.wrap_future(batcher.together(worker, report))
        return reply or await to_thread.run_sync(batcher.alone, worker, report)
    except RefusedError:
        request.app.state.worker_tokens.pop(worker.token_hash, None)
        raise


@router.post("/gang")
def post_check_in(plane: ThePlane, worker: TheWorker, check_in: CheckIn) -> GangState:
    """One machine of a gang says that it is ready, or has failed. The answer holds what all have said."""
    return gangs.check_in(plane, worker, check_in)


@router.put("/artifacts/{digest}", status_code=204, openapi_extra=TAKES_BYTES)
@with_concurrency_limit
def put_output(plane: ThePlane, worker: TheWorker, digest: DigestInPath, request: Request) -> None:
    """Uploads a file of a checkpoint or a verdict."""
    try:
        references.store(plane, worker.org, digest, body_blocks(request, LARGEST_ARTIFACT), f"{worker.run}/uploads")
    except DiskFullError:
        with plane.sessions.begin() as session:
            attempt = attempt_of(session, worker)
            if attempt.machine.parked_at:  # Its worker can add nothing to the reports that it has kept.
                text = "the server's disk is too full for what its stopped machine hands over; free some space now"
                history.log(session, attempt.run, "warning", text)
        raise


@router.get("/artifacts/{digest}", **GIVES_BYTES)
def get_input(plane: ThePlane, worker: TheWorker, digest: DigestInPath, range: Range = None) -> Response:
    """Downloads a file that this attempt needs."""
    assignment = get_assignment(plane, worker)
    inputs = [one.files for one in (assignment.resume, assignment.best, assignment.init, assignment.teacher) if one]
    inputs += [one.files for one in assignment.adapters]
    inputs += [one.files for trial in assignment.trials for one in (trial.resume, trial.best) if one]
    if assignment.serves:
        with plane.reads.begin() as session:
            adapters = [one.checkpoint.files for one in desired_adapters(session, worker)]
        inputs = [{name: one[name] for name in SERVED_FILES if name in one} for one in adapters]
    inputs += assignment.folders.values()
    if digest not in (assignment.package, assignment.rows) and not any(digest in files.values() for files in inputs):
        raise NotFoundError(f"this attempt has no artifact {digest}")
    return send(plane, digest, range)


@router.get("/caches/{versions}", response_class=Response, responses=GIVES_BYTES["responses"] | _NO_CACHE)
def get_cache(plane: ThePlane, worker: TheWorker, versions: DigestInPath) -> Response:
    """The organisation's compile cache for this attempt's model and GPU, and the worker's versions."""
    with plane.reads.begin() as session:
        digest = compile_caches.find(session, attempt_of(session, worker, lock=False), versions, plane.clock())
    return send(plane, digest) if digest else Response(status_code=204)


@router.put("/caches/{versions}/{digest}", status_code=204, openapi_extra=TAKES_BYTES)
@with_concurrency_limit
def put_cache(
    plane: ThePlane, worker: TheWorker, versions: DigestInPath, digest: DigestInPath, request: Request
) -> None:
    """Uploads a compile cache."""
    compile_caches.store(plane, worker, versions, digest, body_blocks(request, CACHE_LIMITS.packed))
