"""A request's body as a stream, for a route that runs in a thread."""

from collections.abc import Iterator

from anyio import from_thread
from fastapi import HTTPException, Request

from flash.core.archive import size_text


def body_blocks(request: Request, most: int | None = None) -> Iterator[bytes]:
    """Refuses a body of more than `most` bytes, whether or not it states its length."""
    stream, size = request.stream(), 0
    stated = int(request.headers.get("content-length", 0))

    async def next_block() -> bytes | None:
        return await anext(stream, None)

    while (block := from_thread.run(next_block)) is not None:
        size += len(block)
        if most is not None and max(size, stated) > most:
            raise HTTPException(413, f"the request's body is over its limit of {size_text(most)}")
        yield block
