"""What a worker calls. It only ever dials out."""

from fastapi import Request, Response

from flash.core.errors import NotFoundError
from flash.core.events import Orders, Report
from flash.core.wire import Assignment
from flash.server import holds
from flash.server.reports import receive
from flash.server.routes.access import ThePlane, TheWorker, attempt_of, gated_router
from flash.server.routes.artifacts import GIVES_BYTES, LARGEST_ARTIFACT, TAKES_BYTES, DigestInPath, Range, send
from flash.server.routes.body import body_blocks
from flash.server.views import view_assignment

# Between a worker's reports to a shared plane, while it has only progress to tell.
SHARED_PACE_SECONDS = 5

router = gated_router("/worker")


@router.get("/assignment")
def get_assignment(plane: ThePlane, worker: TheWorker) -> Assignment:
    with plane.reads.begin() as session:
        return view_assignment(session, plane, attempt_of(session, worker, lock=False))


@router.post("/reports")
def post_report(plane: ThePlane, worker: TheWorker, report: Report) -> Orders:
    with plane.sessions.begin() as session:
        session.autoflush = False  # Each row is then written once.
        receive(session, plane, attempt := attempt_of(session, worker), report)
        orders = Orders(stop=attempt.stop_asked_at is not None, finish_step=attempt.cap is not None)
    return orders.model_copy(update={"pace": SHARED_PACE_SECONDS}) if plane.shared and not orders.stop else orders


@router.put("/artifacts/{digest}", status_code=204, openapi_extra=TAKES_BYTES)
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
