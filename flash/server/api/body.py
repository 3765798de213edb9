"""A request's body within its limits: whole as JSON, or as a stream for a route that runs in a thread."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

from anyio import from_thread
from fastapi import Request
from pydantic_core import from_json

from flash.common.archive import size_text
from flash.common.json_depth import DEEPEST_JSON, is_deeper
from flash.core.errors import InputError, TooLargeError

# A sender that has gone silent must not keep a thread for ever.
SILENT_SECONDS = 60


class JsonRequest(Request):
    """A request whose JSON body is bounded. FastAPI would read a body of any size and depth."""

    async def read(self, most: int) -> None:
        self._bytes = b"".join([block async for block in _blocks(self, most)]).removeprefix(b"\xef\xbb\xbf")
        try:
            self._value = from_json(self._bytes, allow_inf_nan=False) if self._bytes else None
            # Few bodies have that many brackets at all.
            too_deep = sum(map(self._bytes.count, b"[{")) > DEEPEST_JSON and is_deeper(self._value, DEEPEST_JSON)
        except ValueError as error:
            too_deep = "recursion limit" in str(error)
            if not too_deep:
                raise InputError(f"body: this is not JSON: {error}") from None
        if too_deep:
            raise InputError(f"body: it is nested beyond the limit of {DEEPEST_JSON} levels")
        if self._bytes and "json" not in self.headers.get("content-type", ""):
            raise InputError("body: send it with the header `Content-Type: application/json`")

    async def body(self) -> bytes:
        return self._bytes

    async def json(self) -> Any:
        return self._value


def body_blocks(request: Request, most: int) -> Iterator[bytes]:
    """The body's blocks, up to `most` bytes, for a route that runs in a thread."""
    blocks = _blocks(request, most)

    async def next_block() -> bytes:
        return await anext(blocks, b"")

    while block := from_thread.run(next_block):
        yield block


async def _blocks(request: Request, most: int) -> AsyncIterator[bytes]:
    """Refuses a body of more than `most` bytes, whether or not it states its length."""
    stream = request.stream()
    size = 0
    length = request.headers.get("content-length", "")
    stated = int(length) if length.isdecimal() else 0
    while max(size, stated) <= most:
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                block = await anext(stream, None)
        except TimeoutError:
            raise InputError(f"the request's body stopped coming for {SILENT_SECONDS} s") from None
        if not block:  # Only the last is empty.
            return
        size += len(block)
        if size <= most:
            yield block
    raise TooLargeError(f"the request's body is over its limit of {size_text(most)}")
