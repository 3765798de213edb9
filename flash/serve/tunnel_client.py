"""Keeps a link to the server open, and answers the requests that come down it."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from flash.common.addresses import is_loopback
from flash.common.tunnel import Kind, Receiver, Sender
from flash.core.errors import InputError, first_line
from flash.serve.service import Service

FIRST_WAIT, LONGEST_WAIT = 0.1, 2
# A server that answers the worker's other calls, but has refused this many links in a row, will never take one.
MOST_REFUSALS = 30
PING_SECONDS = 10


class TunnelClient:
    def __init__(self, plane: str, token: str, service: Service, say: Callable[[str], None]) -> None:
        url, self._service, self._say = httpx.URL(plane), service, say
        self._connect = partial(
            connect,
            f"ws{plane.removeprefix('http')}/v1/worker/link",
            additional_headers={"Authorization": f"Bearer {token}"},
            proxy=None if is_loopback(plane) else True,
            ssl=httpx.create_ssl_context() if url.scheme == "https" else None,
            compression=None,
            max_size=None,
            ping_interval=PING_SECONDS,
        )
        self._links: dict[asyncio.Task[None], Sender] = {}
        self.has_linked = asyncio.Event()

    @property
    def has_sent_all(self) -> bool:
        return all(sender.is_empty for sender in self._links.values())

    async def run(self) -> None:
        wait, refusals = FIRST_WAIT, 0
        while True:
            try:
                socket = await self._connect()
            except (OSError, WebSocketException) as error:
                # A proxy's 502 to 504 say that the server is away.
                is_refusal = isinstance(error, InvalidStatus) and error.response.status_code not in (502, 503, 504)
                if (refusals := refusals + 1 if is_refusal else 0) == MOST_REFUSALS:
                    raise InputError(
                        f"the server takes no link ({first_line(error)}); a proxy in front of it must pass WebSockets"
                    ) from None
                wait = min(2 * wait, LONGEST_WAIT)
            else:
                wait, refusals, sender, left = FIRST_WAIT, 0, Sender(), asyncio.Event()
                self._links[link := asyncio.create_task(self._attend(socket, sender, left))] = sender
                link.add_done_callback(self._links.pop)
                self.has_linked.set()
                await left.wait()
                self._say("The link to the server is closing; dialling again")
            await asyncio.sleep(wait * random.random())

    async def _attend(self, socket: ClientConnection, sender: Sender, left: asyncio.Event) -> None:
        receiver, requests = Receiver(), dict[int, asyncio.Task[None]]()

        async def send() -> None:
            with suppress(WebSocketException):
                await sender.run(socket.send)

        def take(number: int, payload: bytes) -> None:
            answering = self._service.answer(payload, lambda kind, data: sender.put(kind, number, data))
            requests[number] = asyncio.create_task(answering)
            requests[number].add_done_callback(lambda _: requests.pop(number))

        sending = asyncio.create_task(send())
        try:
            with suppress(WebSocketException):
                while True:
                    for kind, number, payload in receiver.frames(await socket.recv(decode=False)):
                        if kind is Kind.ASK:
                            take(number, payload)
                        elif kind is Kind.DROP and number in requests:
                            requests[number].cancel()
                        elif kind is Kind.LEAVE:
                            left.set()
        finally:
            left.set()
            for task in (sending, *requests.values()):
                task.cancel()
            await socket.close()
