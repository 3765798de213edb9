"""What a user's key adds to a connection: finding the server, paged lists, event streams and resumable uploads."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
from httpx_sse import EventSource, SSEError

from flash.client.connection import ANSWER_SECONDS, CONNECT_SECONDS, Connection
from flash.client.embedded_server import EmbeddedServer
from flash.client.login import require_key, shared_url
from flash.client.responses import checked, json_of
from flash.common.retries import Outage
from flash.core.errors import FlashError, InputError, NotFoundError, first_line
from flash.core.wire import RunEvent

PAGE = 200
BLOCK_BYTES = 2**20
PART_BYTES = 64 * 2**20
# The server reads and writes all of a file to join its parts. A slow store still does this much.
JOINED_BYTES_PER_SECOND = 5 * 2**20
# The server says something every 10 seconds, so a stream that is silent for longer has been lost.
SILENT_SECONDS = 35
REOPEN_SECONDS = 0.5
# A model may have a cold start, and then write a long answer.
MODEL_TIMEOUT = httpx.Timeout(3600, connect=CONNECT_SECONDS)

Progress = Callable[[str, int, int], None]
"""Is given a file's name, how many of its bytes the server has, and its size."""


class ApiSession(Connection):
    """A connection with a user's key, to a shared server or the embedded one."""

    def __init__(self, url: str | None = None, key: str | None = None, patience: float = 15) -> None:
        """What is left out is found as the `flash` command finds it. `patience` is in seconds."""
        url = url or shared_url()
        self._is_embedded = not url
        if url:
            super().__init__(url, key or require_key(url), patience)
        else:
            server = EmbeddedServer()
            address = server.start()
            super().__init__(address.url, key or address.api_key, patience, revive=lambda: server.start().url)

    def upload(self, file: Path, digest: str, progress: Progress | None = None) -> None:
        """Sends only what the server lacks, so that an upload which broke off goes on where it stopped."""
        size = file.stat().st_size

        def tell(sent: int) -> None:
            if progress:
                progress(file.name, sent, size)

        def send(digest: str, start: int, length: int) -> None:
            if not self._has(digest):
                stated = {"Content-Length": str(length)}
                self._with_retries(lambda: self._put(digest, _blocks(file, start, length, tell), headers=stated))
            tell(start + length)

        if size <= PART_BYTES or self._has(digest):
            return send(digest, 0, size)
        parts = []
        for start in range(0, size, PART_BYTES):
            part = hashlib.sha256()
            length = min(PART_BYTES, size - start)
            for block in _blocks(file, start, length):
                part.update(block)
            parts.append(part.hexdigest())
            send(parts[-1], start, length)
        timeout = httpx.Timeout(ANSWER_SECONDS + size / JOINED_BYTES_PER_SECOND, connect=CONNECT_SECONDS)
        self.call("POST", f"/artifacts/{digest}/parts", json={"parts": parts}, timeout=timeout)

    def _has(self, digest: str) -> bool:
        with contextlib.suppress(NotFoundError):
            return bool(self.call("GET", f"/artifacts/{digest}/size"))
        return False

    def _items(self, path: str, most: int | None = None, **filters: object) -> Iterator[Any]:
        """A page is fetched only when the one before it is used up."""
        query = {name: value for name, value in filters.items() if value is not None}
        while most is None or most > 0:
            response = self.request("GET", path, params=query | {"limit": min(most or PAGE, PAGE)})
            page = json_of(response)[:most]
            yield from page
            cursor = response.headers.get("X-Next-Cursor")
            if not cursor:
                return
            query["cursor"] = cursor
            most = most and most - len(page)

    def _events(self, path: str, cursor: int, follow: bool) -> Iterator[RunEvent]:
        outage = Outage(self.patience)
        timeout = httpx.Timeout(SILENT_SECONDS, connect=CONNECT_SECONDS)
        while True:
            query = {"cursor": cursor, "follow": follow}
            try:
                with self._http.stream("GET", path, params=query, timeout=timeout) as response:
                    checked(response)
                    outage.end()
                    for event in map(RunEvent.model_validate_json, _event_data(response)):
                        yield event
                        if event.kind == "end":
                            return
                        cursor = event.cursor
            except SSEError:
                raise FlashError(f"what answers at {self.url} sent no stream of events") from None
            except httpx.HTTPError as failure:
                self._wait_or_raise(failure, outage)
            else:
                if not follow:
                    return
                time.sleep(REOPEN_SECONDS)

    def _chunks(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        request = self._http.build_request("POST", path, json=body, timeout=MODEL_TIMEOUT)
        try:
            response = self._with_retries(lambda: checked(self._http.send(request, stream=True)))
            with contextlib.closing(response):
                for data in _event_data(response):
                    if data.strip() == "[DONE]":
                        return
                    chunk = json.loads(data)
                    if error := chunk.get("error"):
                        raise FlashError(error["message"])
                    yield chunk
        except (httpx.HTTPError, ValueError) as failure:
            raise FlashError(f"the answer broke off: {first_line(failure)}") from failure
        raise FlashError("the answer broke off")


def _blocks(file: Path, start: int, length: int, tell: Callable[[int], None] | None = None) -> Iterator[bytes]:
    with file.open("rb") as content:
        content.seek(start)
        while left := start + length - content.tell():
            block = content.read(min(BLOCK_BYTES, left))
            if not block:
                raise InputError(f"{file} changed while it was being uploaded; try again")
            yield block
            if tell:
                tell(content.tell())


def _event_data(response: httpx.Response) -> Iterator[str]:
    """httpx-sse gives a keep-alive comment as an event without data."""
    return (event.data for event in EventSource(response).iter_sse() if event.data)
