"""The frames in which the control plane hands requests to an inference server, and gets the answers.

They travel over one WebSocket, which the inference server opens. All that is ready at one moment goes in one message,
so a step of decoding costs one write however many streams there are.
"""

import asyncio
import struct
from collections.abc import Awaitable, Callable, Iterator
from enum import IntEnum, StrEnum

MESSAGE_BYTES = 2**20
MOST_REQUEST_BYTES = 32 * 2**20
MOST_ANSWER_BYTES = 128 * 2**20
# The code of a bad request whose prompt is too long. OpenAI's clients look for it, to shorten the conversation.
CONTEXT_EXCEEDED = "context_length_exceeded"
_HEAD = struct.Struct("!BQI")


class FrameKind(IntEnum):
    """What a frame says."""

    ASK = 1
    """A line with the InferenceProtocol, the adapter's id and the name that was asked for, and then the body."""
    DROP = 2
    """The caller has hung up."""
    LEAVE = 3
    """This replica is stopping: connect to another, and finish what is open here."""
    WHOLE = 4
    EVENTS = 5
    END = 6
    """The last of the events."""
    FAILED = 7
    """A line with the error's code, and then its text."""
    ELSEWHERE = 8
    """This machine no longer takes requests for that adapter."""


class InferenceProtocol(StrEnum):
    """The inference API that a request is for."""

    CHAT = "chat"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"
    COUNT = "count"


class FrameSender:
    """Queues frames, and sends all that are waiting in one message."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._ready = asyncio.Event()

    def put(self, kind: FrameKind, number: int, payload: bytes = b"") -> None:
        self._buffer += _HEAD.pack(kind, number, len(payload))
        self._buffer += payload
        self._ready.set()

    async def run(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            await self._ready.wait()
            while self._buffer:
                message = bytes(self._buffer[:MESSAGE_BYTES])
                del self._buffer[:MESSAGE_BYTES]
                await send(message)
            self._ready.clear()

    @property
    def is_empty(self) -> bool:
        return not self._ready.is_set()


class FrameReceiver:
    """Cuts messages into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def frames(self, message: bytes) -> Iterator[tuple[FrameKind, int, bytes]]:
        """Those that this message completes. Raises ValueError for what is no frame."""
        self._buffer += message
        while len(self._buffer) >= _HEAD.size:
            kind, number, size = _HEAD.unpack_from(self._buffer)
            if size > MOST_ANSWER_BYTES:
                raise ValueError(f"a frame of {size} bytes")
            end = _HEAD.size + size
            if len(self._buffer) < end:
                return
            payload = bytes(self._buffer[_HEAD.size : end])
            del self._buffer[:end]
            yield FrameKind(kind), number, payload
