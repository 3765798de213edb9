"""What a user's key adds to a connection: finding the server, lists in pages, events, and uploads that can go on."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx

from flash.client.connection import ANSWER_SECONDS, CONNECT_SECONDS, Connection, Outage
from flash.client.embedded_server import EmbeddedPlane
from flash.client.login import require_key, shared_url
from flash.client.responses import checked, json_of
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
# A model may have to wake, and then write a long answer.
MODEL_TIMEOUT = httpx.Timeout(3600, connect=CONNECT_SECONDS)

Progress = Callable[[str, int, int], None]
"""Is given a file's name, how many of its bytes the server has, and its size."""


class ApiSession(Connection):
    def __init__(self, url: str | None = None, key: str | None = None, patience: float = 15) -> None:
        """What is left out is found as the `flash` command finds it. `patience` is in seconds."""
        self._is_embedded = not (url := url or shared_url())
        if url:
            super().__init__(url, key or require_key(url), patience)
        else:
            address = (plane := EmbeddedPlane()).start()
            super().__init__(address.url, key or address.api_key, patience, revive=lambda: plane.start().url)

    @cached_property
    def capabilities(self) -> list[str]:
        return self.call("GET", "/health").get("capabilities", [])

    def upload(self, file: Path, digest: str, progress: Progress | None = None) -> None:
        """Sends only what the server lacks, so that an upload which broke off goes on where it stopped."""
        size = file.stat().st_size

        def tell(sent: int) -> None:
            if progress:
                progress(file.name, sent, size)

        def send(digest: str, start: int, length: int) -> None:
            if not self._has(digest):
                stated = {"Content-Length": str(length)}
                self._persist(lambda: self._put(digest, _blocks(file, start, length, tell), headers=stated))
            tell(start + length)

        if size <= PART_BYTES or "parts" not in self.capabilities or self._has(digest):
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
            yield from (page := json_of(response)[:most])
            if not (cursor := response.headers.get("X-Next-Cursor")):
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
                    if "text/event-stream" not in checked(response).headers.get("Content-Type", ""):
                        raise FlashError(f"what answers at {self.url} sent no stream of events")
                    outage.end()
                    for event in map(RunEvent.model_validate_json, _data_lines(response)):
                        yield event
                        if event.kind == "end":
                            return
                        cursor = event.cursor
            except httpx.HTTPError as failure:
                self._wait_or_raise(failure, outage)
            else:
                if not follow:
                    return
                time.sleep(REOPEN_SECONDS)

    def _chunks(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        request = self._http.build_request("POST", path, json=body, timeout=MODEL_TIMEOUT)
        try:
            with contextlib.closing(self._persist(lambda: checked(self._http.send(request, stream=True)))) as response:
                for data in _data_lines(response):
                    if data.strip() == b"[DONE]":
                        return
                    if error := (chunk := json.loads(data)).get("error"):
                        raise FlashError(error["message"])
                    yield chunk
        except (httpx.HTTPError, ValueError) as failure:
            raise FlashError(f"the answer broke off: {first_line(failure)}") from failure
        raise FlashError("the answer broke off")


def _blocks(file: Path, start: int, length: int, tell: Callable[[int], None] | None = None) -> Iterator[bytes]:
    with file.open("rb") as content:
        content.seek(start)
        while left := start + length - content.tell():
            if not (block := content.read(min(BLOCK_BYTES, left))):
                raise InputError(f"{file} changed while it was being uploaded; try again")
            yield block
            if tell:
                tell(content.tell())


def _data_lines(response: httpx.Response) -> Iterator[bytes]:
    # Not `iter_lines`: it also breaks at U+2028 and its like, which a log line may hold, and yields a cut-off line.
    rest = b""
    for block in response.iter_bytes():
        *lines, rest = (rest + block).split(b"\n")
        yield from (line[5:] for line in lines if line.startswith(b"data:"))
