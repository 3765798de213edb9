"""Files in and out, streamed, by digest."""

from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from fastapi.responses import StreamingResponse

from flash.core.contents import PACKAGE_LIMITS
from flash.core.ids import DIGEST_PATTERN
from flash.server.plane import Plane
from flash.server.routes.access import ThePlane, require_key
from flash.server.routes.body import body_blocks

DigestInPath = Annotated[str, Path(pattern=DIGEST_PATTERN)]

router = APIRouter(prefix="/artifacts", dependencies=[Depends(require_key)])


@router.put("/{digest}", status_code=204)
def put_artifact(plane: ThePlane, digest: DigestInPath, request: Request) -> None:
    store(plane, digest, body_blocks(request, PACKAGE_LIMITS.packed))


@router.get("/{digest}")
def get_artifact(plane: ThePlane, digest: DigestInPath) -> StreamingResponse:
    return StreamingResponse(plane.artifacts.read(digest), media_type="application/octet-stream")


def store(plane: Plane, digest: str, blocks: Iterable[bytes]) -> None:
    try:
        plane.artifacts.write(digest, blocks)
    except OSError as error:
        raise HTTPException(507, f"the artifact store cannot be written: {error.strerror}") from error
