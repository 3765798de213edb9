"""The inference server's end of the reverse tunnel, a WebSocket over which the control plane sends it requests."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from flash.common.addresses import is_loopback
from flash.common.retries import Backoff
from flash.common.tunnel import FrameKind, FrameReceiver, FrameSender
from flash.core.errors import InputError, first_line
from flash.serve.service import InferenceService

BACKOFF = Backoff(first=0.1, longest=2, jitter=(0, 1))
# A control plane that answers the worker's other calls, but has refused this many tunnels in a row, never takes one.
MAX_REFUSALS = 30
PING_SECONDS = 10


class TunnelClient:
    """Keeps the tunnel open, and passes its requests to the InferenceService."""

    def __init__(self, api_url: str, token: str, service: InferenceService, log: Callable[[str], None]) -> None:
        self._service = service
        self._log = log
        self._connect = partial(
            connect,
            f"ws{api_url.removeprefix('http')}/v1/worker/link",
            additional_headers={"Authorization": f"Bearer {token}"},
            proxy=None if is_loopback(api_url) else True,
            ssl=httpx.create_ssl_context() if api_url.startswith("https:") else None,
            compression=None,
            max_size=None,
            ping_interval=PING_SECONDS,
        )
        self._senders: dict[asyncio.Task[None], FrameSender] = {}
        self.has_connected = False

    @property
    def has_sent_all(self) -> bool:
        return all(sender.is_empty for sender in self._senders.values())

    async def run(self) -> None:
        """Reconnects for ever. A tunnel whose replica is stopping finishes its requests beside the next."""
        while True:
            socket = await self._connect_with_retries()
            sender = FrameSender()
            closing = asyncio.Event()
            serving = asyncio.create_task(self._serve(socket, sender, closing))
            self._senders[serving] = sender
            serving.add_done_callback(self._senders.pop)
            self.has_connected = True
            await closing.wait()
            self._log("The tunnel to the control plane is closing; reconnecting")
            await asyncio.sleep(BACKOFF.seconds(1))

    async def _connect_with_retries(self) -> ClientConnection:
        """No tenacity stop counts only the refusals in a row, so the loop is ours."""
        failures = refusals = 0
        while True:
            try:
                return await self._connect()
            except (OSError, WebSocketException) as error:
                # A proxy's 502 to 504 say that the control plane is away.
                is_refusal = isinstance(error, InvalidStatus) and error.response.status_code not in (502, 503, 504)
                refusals = refusals + 1 if is_refusal else 0
                if refusals == MAX_REFUSALS:
                    refusal = f"the control plane refuses the tunnel ({first_line(error)})"
                    raise InputError(f"{refusal}; a proxy in front of it must pass WebSockets") from None
            failures += 1
            await asyncio.sleep(BACKOFF.seconds(failures + 1))

    async def _serve(self, socket: ClientConnection, sender: FrameSender, closing: asyncio.Event) -> None:
        receiver = FrameReceiver()
        requests = dict[int, asyncio.Task[None]]()

        async def send() -> None:
            with suppress(WebSocketException):
                await sender.run(socket.send)

        def start_request(number: int, payload: bytes) -> None:
            answering = self._service.answer(payload, lambda kind, data: sender.put(kind, number, data))
            requests[number] = asyncio.create_task(answering)
            requests[number].add_done_callback(lambda _: requests.pop(number))

        sending = asyncio.create_task(send())
        try:
            with suppress(WebSocketException):
                while True:
                    for kind, number, payload in receiver.frames(await socket.recv(decode=False)):
                        if kind is FrameKind.ASK:
                            start_request(number, payload)
                        elif kind is FrameKind.DROP and number in requests:
                            requests[number].cancel()
                        elif kind is FrameKind.LEAVE:
                            closing.set()
        finally:
            closing.set()
            for task in (sending, *requests.values()):
                task.cancel()
            await socket.close()
