"""What a worker calls. It only ever dials out."""

import asyncio

from anyio import to_thread
from fastapi import Request, Response

from flash.core.caches import CACHE_LIMITS
from flash.core.errors import NotFoundError, RefusedError
from flash.core.events import Orders, Report
from flash.core.wire import Assignment
from flash.server import caches, holds
from flash.server.intake import Intake
from flash.server.routes.access import Reporter, ThePlane, TheWorker, gated_router
from flash.server.routes.artifacts import GIVES_BYTES, LARGEST_ARTIFACT, TAKES_BYTES, DigestInPath, Range, send
from flash.server.routes.body import body_blocks
from flash.server.routes.lanes import in_own_lane
from flash.server.views import view_assignment
from flash.server.workers import attempt_of

_NO_CACHE = {204: {"description": "There is none, or this attempt must not use it."}}

router = gated_router("/worker")


@router.get("/assignment")
def get_assignment(plane: ThePlane, worker: TheWorker) -> Assignment:
    with plane.reads.begin() as session:
        return view_assignment(session, plane, attempt_of(session, worker, lock=False))


@router.post("/reports")
async def post_report(request: Request, worker: Reporter, report: Report) -> Orders:
    intake: Intake = request.app.state.intake
    try:
        orders = await asyncio.wrap_future(intake.together(worker, report))
        return orders or await to_thread.run_sync(intake.alone, worker, report)
    except RefusedError:
        request.app.state.reporters.pop(worker.token_hash, None)
        raise


@router.put("/artifacts/{digest}", status_code=204, openapi_extra=TAKES_BYTES)
@in_own_lane
def put_output(plane: ThePlane, worker: TheWorker, digest: DigestInPath, request: Request) -> None:
    holds.store(plane, worker.org, digest, body_blocks(request, LARGEST_ARTIFACT), f"{worker.run}/uploads")


@router.get("/artifacts/{digest}", **GIVES_BYTES)
def get_input(plane: ThePlane, worker: TheWorker, digest: DigestInPath, range: Range = None) -> Response:
    assignment = get_assignment(plane, worker)
    checkpoints = [one.files for one in (assignment.resume, assignment.init, assignment.teacher) if one]
    if digest != assignment.package and not any(
        digest in one.values() for one in (*checkpoints, *assignment.folders.values())
    ):
        raise NotFoundError(f"this attempt has no artifact {digest}")
    return send(plane, digest, range)


@router.get("/caches/{versions}", response_class=Response, responses=GIVES_BYTES["responses"] | _NO_CACHE)
def get_cache(plane: ThePlane, worker: TheWorker, versions: DigestInPath) -> Response:
    """The organisation's compile cache for this attempt's model and card, and the worker's versions."""
    with plane.reads.begin() as session:
        digest = caches.find(session, attempt_of(session, worker, lock=False), versions, plane.clock())
    return send(plane, digest) if digest else Response(status_code=204)


@router.put("/caches/{versions}/{digest}", status_code=204, openapi_extra=TAKES_BYTES)
@in_own_lane
def put_cache(
    plane: ThePlane, worker: TheWorker, versions: DigestInPath, digest: DigestInPath, request: Request
) -> None:
    caches.store(plane, worker, versions, digest, body_blocks(request, CACHE_LIMITS.packed))
