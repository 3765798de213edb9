"""Files in and out, streamed, by digest."""

import re
from itertools import chain
from typing import Annotated, Any

from fastapi import Header, Path, Request, Response
from fastapi.responses import StreamingResponse

from flash.common.archive import size_text
from flash.core.errors import NotFoundError, TooLargeError
from flash.core.ids import DIGEST_PATTERN
from flash.core.wire import Parts, Stored
from flash.server.api.auth import Reader, ThePlane, Writer, authenticated_router
from flash.server.api.body import body_blocks
from flash.server.api.concurrency_limit import with_concurrency_limit
from flash.server.api.errors import error_response
from flash.server.artifacts import references
from flash.server.control_plane import ControlPlane

LARGEST_ARTIFACT = 128 * 2**30

DigestInPath = Annotated[str, Path(pattern=DIGEST_PATTERN)]
Range = Annotated[str | None, Header(description="`bytes=N-`, to go on with a download. Other forms are ignored.")]
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
TAKES_BYTES = {"requestBody": {"content": _BYTES}}
GIVES_BYTES: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": _BYTES}, 206: {"content": _BYTES, "description": "From the byte in `Range` on."}},
}

router = authenticated_router("/artifacts")


@router.put("/{digest}", status_code=204, openapi_extra=TAKES_BYTES)
@with_concurrency_limit
def put_artifact(plane: ThePlane, caller: Writer, digest: DigestInPath, request: Request) -> None:
    """Stores the body under its SHA-256. It is deleted if no run uses it within 7 days."""
    references.store(plane, caller.org, digest, body_blocks(request, LARGEST_ARTIFACT))


@router.get("/{digest}/size")
def get_size(plane: ThePlane, caller: Reader, digest: DigestInPath) -> Stored:
    """A file's size. What is stored already need not be uploaded again."""
    return Stored(digest=digest, size=references.require(plane, caller.org, digest))


@router.post("/{digest}/parts", status_code=204)
@with_concurrency_limit
def join_parts(plane: ThePlane, caller: Writer, digest: DigestInPath, body: Parts) -> None:
    """A large file is uploaded in parts, each an artifact of its own, so that a broken upload can go on."""
    if references.size_of(plane, caller.org, digest) is not None:
        return
    sizes = {part: references.require(plane, caller.org, part) for part in dict.fromkeys(body.parts)}
    if sum(sizes[part] for part in body.parts) > LARGEST_ARTIFACT:
        raise TooLargeError(f"together the parts are over the limit of {size_text(LARGEST_ARTIFACT)} for a file")
    references.store(plane, caller.org, digest, chain.from_iterable(map(plane.artifacts.read, body.parts)))
    with plane.sessions.begin() as session:
        references.release(session, caller.org, [references.UPLOADS], plane.clock(), only=set(body.parts) - {digest})


@router.get("/{digest}", **GIVES_BYTES)
def get_artifact(plane: ThePlane, caller: Reader, digest: DigestInPath, range: Range = None) -> Response:
    """Downloads a file."""
    return send(plane, digest, range, size=references.require(plane, caller.org, digest))


def send(
    plane: ControlPlane,
    digest: str,
    range: str | None = None,
    kind: str = "application/octet-stream",
    size: int | None = None,
) -> Response:
    """Streams a stored file. A `size` that is known already saves a call to the store."""
    size = plane.artifacts.size(digest) if size is None else size
    if size is None:
        raise NotFoundError(f"there is no artifact {digest}")
    asked = re.fullmatch(r"bytes=([0-9]{1,18})-", range or "")
    start = int(asked[1]) if asked else 0
    if start and start >= size:
        return error_response("bad_range", f"the file has only {size} bytes", {"Content-Range": f"bytes */{size}"})
    headers = {"Content-Length": str(size - start), "Accept-Ranges": "bytes", "ETag": f'"{digest}"'}
    headers |= {"Content-Range": f"bytes {start}-{size - 1}/{size}"} if start else {}
    return StreamingResponse(plane.artifacts.read(digest, start), 206 if start else 200, headers, kind)
