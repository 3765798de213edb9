"""The tunnels that workers have opened to this replica, and the requests open on each. For the event loop alone."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count

import httpx

from flash.common.tunnel import MOST_ANSWER_BYTES, FrameKind, FrameSender
from flash.core.errors import TooFastError

# For each organisation, at each replica.
MOST_OPEN = 1024
CONNECT_SECONDS = 5


class TunnelRequest:
    """One request on a tunnel."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._arrived = asyncio.Event()
        self.ending: FrameKind | None = None
        self.last = b""
        """The payload of the frame that ended it."""
        self.is_lost = False
        """Its tunnel broke, or its caller read too slowly."""

    def take(self, kind: FrameKind, payload: bytes) -> None:
        if kind is FrameKind.EVENTS:
            self._data += payload
            self.is_lost |= len(self._data) > MOST_ANSWER_BYTES
        else:
            self.ending = kind
            self.last = payload
        self._arrived.set()

    def lose(self) -> None:
        self.is_lost = self.ending is None
        self._arrived.set()

    @property
    def has_events(self) -> bool:
        return bool(self._data)

    async def events(self) -> bytes:
        """The events that have come since the last call, so a replica that falls behind writes less often."""
        await self._arrived.wait()
        self._arrived.clear()
        data = bytes(self._data)
        self._data = bytearray()
        return data


class Tunnel:
    """One worker's WebSocket, over which many requests are multiplexed."""

    def __init__(self) -> None:
        self.sender = FrameSender()
        self._numbers = count()
        self.calls: dict[int, TunnelRequest] = {}

    @contextmanager
    def ask(self, payload: bytes) -> Iterator[TunnelRequest]:
        """Sends a request. Leaving the block before the answer's end stops the decoding."""
        number = next(self._numbers)
        call = self.calls[number] = TunnelRequest()
        self.sender.put(FrameKind.ASK, number, payload)
        try:
            yield call
        finally:
            del self.calls[number]
            if call.ending is None:
                self.sender.put(FrameKind.DROP, number)

    def take(self, kind: FrameKind, number: int, payload: bytes) -> None:
        call = self.calls.get(number)
        if call and not (call.is_lost or call.ending):
            call.take(kind, payload)


class Tunnels:
    """This replica's tunnels, and its count of each organisation's open requests."""

    def __init__(self) -> None:
        self.by_attempt: dict[int, Tunnel] = {}
        self._all: set[Tunnel] = set()
        self._open = Counter[str]()

    @cached_property
    def peers(self) -> httpx.AsyncClient:
        """A client for requests whose worker has its tunnel to another replica."""
        timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
        limits = httpx.Limits(max_connections=None)
        return httpx.AsyncClient(timeout=timeout, limits=limits, trust_env=False)

    @contextmanager
    def open(self, attempt: int) -> Iterator[Tunnel]:
        tunnel = self.by_attempt[attempt] = Tunnel()
        self._all.add(tunnel)
        try:
            yield tunnel
        finally:
            self._all.remove(tunnel)
            if self.by_attempt.get(attempt) is tunnel:
                del self.by_attempt[attempt]
            for call in tunnel.calls.values():
                call.lose()

    @contextmanager
    def counting(self, org: str) -> Iterator[None]:
        if self._open[org] >= MOST_OPEN:
            raise TooFastError(f"`{org}` is at its limit of {MOST_OPEN:,} open requests to its models")
        self._open[org] += 1
        try:
            yield
        finally:
            self._open[org] -= 1

    async def drain(self, seconds: float) -> None:
        """Sends the workers to other replicas, and waits for what is open here."""
        deadline = asyncio.get_running_loop().time() + seconds
        self.by_attempt.clear()
        for tunnel in self._all:
            tunnel.sender.put(FrameKind.LEAVE, 0)
        while any(tunnel.calls for tunnel in self._all) and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)
