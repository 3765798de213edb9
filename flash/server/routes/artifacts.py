"""Files in and out, streamed, by digest."""

from collections.abc import Iterator
from typing import Annotated

from anyio import from_thread
from fastapi import APIRouter, Depends, HTTPException, Path, Request
from fastapi.responses import StreamingResponse

from flash.core.ids import DIGEST_PATTERN
from flash.server.routes.access import ThePlane, require_key

DigestInPath = Annotated[str, Path(pattern=DIGEST_PATTERN)]

router = APIRouter(prefix="/artifacts", dependencies=[Depends(require_key)])


@router.put("/{digest}", status_code=204)
def put_artifact(plane: ThePlane, digest: DigestInPath, request: Request) -> None:
    try:
        plane.artifacts.write(digest, _body(request))
    except OSError as error:
        raise HTTPException(507, f"the artifact store cannot be written: {error.strerror}") from error


@router.get("/{digest}")
def get_artifact(plane: ThePlane, digest: DigestInPath) -> StreamingResponse:
    return StreamingResponse(plane.artifacts.read(digest), media_type="application/octet-stream")


def _body(request: Request) -> Iterator[bytes]:
    """The request's body, for a route that runs in a thread."""
    stream = request.stream()

    async def next_block() -> bytes | None:
        return await anext(stream, None)

    while (block := from_thread.run(next_block)) is not None:
        yield block
