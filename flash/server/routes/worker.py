"""What a worker calls. It only ever dials out."""

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from flash.core.errors import NotFoundError
from flash.core.events import Orders, Report
from flash.core.wire import Assignment
from flash.server.reports import receive
from flash.server.routes.access import ThePlane, Token, attempt_of
from flash.server.routes.artifacts import DigestInPath, get_artifact, store
from flash.server.routes.body import body_blocks
from flash.server.views import view_assignment

router = APIRouter(prefix="/worker")


@router.get("/assignment")
def get_assignment(plane: ThePlane, token: Token) -> Assignment:
    with plane.sessions.begin() as session:
        return view_assignment(session, attempt_of(session, token), plane.hf_token)


@router.post("/reports")
def post_report(plane: ThePlane, token: Token, report: Report) -> Orders:
    with plane.sessions.begin() as session:
        attempt = attempt_of(session, token)
        receive(session, plane.artifacts, attempt, report, plane.clock())
        return Orders(stop=attempt.stop_asked_at is not None, finish_step=attempt.cap is not None)


@router.put("/artifacts/{digest}", status_code=204)
def put_output(plane: ThePlane, token: Token, digest: DigestInPath, request: Request) -> None:
    with plane.sessions.begin() as session:
        attempt_of(session, token)
    store(plane, digest, body_blocks(request))


@router.get("/artifacts/{digest}")
def get_input(plane: ThePlane, token: Token, digest: DigestInPath) -> StreamingResponse:
    assignment = get_assignment(plane, token)
    checkpoints = [one for one in (assignment.resume, assignment.init, assignment.teacher) if one]
    if digest != assignment.package and not any(digest in one.files.values() for one in checkpoints):
        raise NotFoundError(f"this attempt has no artifact {digest}")
    return get_artifact(plane, digest)
