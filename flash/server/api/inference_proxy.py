"""Passes a request to the machine that serves its model, and the answer back as it comes. It reads neither."""

import asyncio
import time
from collections.abc import Mapping

import httpx
from fastapi import Request, Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from flash.common.tunnel import CONTEXT_EXCEEDED, FrameKind, InferenceProtocol
from flash.core.errors import UnavailableError
from flash.server.api.auth import token_of
from flash.server.api.errors import error_response_for
from flash.server.api.middleware import HUNG_UP, STATUS
from flash.server.control_plane import ControlPlane
from flash.server.deployments.routing import QueryCoalescer, find_target
from flash.server.deployments.tunnels import Tunnel, Tunnels

PATHS = {
    InferenceProtocol.CHAT: "/chat/completions",
    InferenceProtocol.COMPLETIONS: "/completions",
    InferenceProtocol.RESPONSES: "/responses",
    InferenceProtocol.MESSAGES: "/v1/messages",
    InferenceProtocol.COUNT: "/v1/messages/count_tokens",
}
# A little less than the ten minutes after which the OpenAI and Anthropic clients give up.
WAKE_SECONDS = 540
FIRST_WAIT = 0.01
LONGEST_WAIT = 0.5
# The request itself may be what kills the inference server.
MOST_LOSSES = 2
# On a request: it comes from another replica, and is passed on no further. On its answer: look again.
_FORWARDED = "x-flash-passed"
_EVENTS = {"content-type": "text/event-stream", "cache-control": "no-store", "x-accel-buffering": "no"}
_LOST = "the machine that served this request was lost; try again"


class InferenceProxy(Response):
    """A response that is fetched as it is sent: over a tunnel here, or from the replica that has it."""

    def __init__(self, request: Request, org: str, protocol: InferenceProtocol, model: str, body: bytes) -> None:
        super().__init__()
        self._request = request
        self._org = org
        self._protocol = protocol
        self._model = model
        self._body = body
        self._plane: ControlPlane = request.app.state.plane
        self._tunnels: Tunnels = request.app.state.tunnels
        self._queries: QueryCoalescer = request.app.state.queries
        self._has_begun = False
        self._has_ended = False
        self._losses = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._send = send
        with self._tunnels.counting(self._org):
            # The body has been read, so all that can still be received is that the caller has gone.
            answering = asyncio.create_task(self._answer())
            listening = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
                if answering.done() or self._has_ended:
                    return await answering
                scope["state"][STATUS] = HUNG_UP
            finally:
                answering.cancel()
                listening.cancel()

    async def _answer(self) -> None:
        deadline = time.monotonic() + WAKE_SECONDS
        wait = FIRST_WAIT
        is_forwarded = _FORWARDED in self._request.headers
        while True:
            if target := await self._queries.find(find_target, self._org, self._model):
                if tunnel := self._tunnels.by_attempt.get(target.attempt):
                    await self._over_tunnel(tunnel, target.deployment)
                elif target.replica_url and not is_forwarded:
                    await self._over_replica(target.replica_url)
            if self._has_ended:
                return
            if is_forwarded:
                return await self._send_error("unavailable", "that model has no tunnel here", {_FORWARDED: "again"})
            if self._losses >= MOST_LOSSES:
                raise UnavailableError(_LOST)
            if self._plane.stopping.is_set():
                raise UnavailableError("this replica is shutting down; try again")
            if time.monotonic() > deadline:
                raise UnavailableError(f"`{self._model}` is still waking (a cold start); try again")
            wait = min(2 * wait, LONGEST_WAIT)
            await asyncio.sleep(wait)

    async def _over_tunnel(self, tunnel: Tunnel, deployment: str) -> None:
        with tunnel.ask(f"{self._protocol} {deployment} {self._model}\n".encode() + self._body) as call:
            while not (call.ending or call.is_lost):
                if events := await call.events():
                    await self._stream(events)
        events = await call.events() if call.has_events else b""
        if call.ending is FrameKind.END:
            await self._stream(events + call.last, is_last=True)
        elif call.ending is FrameKind.WHOLE and not self._has_begun:
            await self._begin(200, {"content-type": "application/json", "content-length": str(len(call.last))})
            await self._write(call.last, is_last=True)
        elif call.ending is FrameKind.FAILED:
            code, _, text = call.last.decode(errors="replace").partition("\n")
            is_known = code in ("bad_request", CONTEXT_EXCEEDED, "unavailable")
            await self._send_error(code if is_known else "internal", text)
        elif call.ending is not FrameKind.ELSEWHERE:
            await self._note_loss()

    async def _over_replica(self, url: str) -> None:
        headers = {"authorization": f"Bearer {token_of(self._request)}", "content-type": "application/json"}
        forwarding = self._tunnels.peers.stream(
            "POST", f"{url}/v1/serve{PATHS[self._protocol]}", content=self._body, headers=headers | {_FORWARDED: "1"}
        )
        try:
            async with forwarding as answer:
                if _FORWARDED in answer.headers:
                    return
                if answer.headers.get("content-type") == _EVENTS["content-type"]:
                    async for events in answer.aiter_raw():
                        await self._stream(events)
                    return await self._stream(b"", is_last=True)
                body = await answer.aread()
        except (httpx.ConnectError, httpx.ConnectTimeout):  # It has gone, and the worker will connect to another.
            return
        except httpx.HTTPError:
            return await self._note_loss()
        kept = {name: answer.headers[name] for name in ("content-type", "retry-after") if name in answer.headers}
        await self._begin(answer.status_code, kept | {"content-length": str(len(body))})
        await self._write(body, is_last=True)

    async def _note_loss(self) -> None:
        """Unless the caller has seen some of the answer, it is asked for again."""
        self._losses += 1
        if self._has_begun:
            await self._send_error("unavailable", _LOST)

    async def _send_error(self, code: str, text: str, headers: dict[str, str] | None = None) -> None:
        response = error_response_for(self._request, code, text, headers)
        if self._has_begun:  # In a form that the clients of every protocol raise.
            error = {"type": "api_error", "code": code, "message": text}
            event = b"\n\nevent: error\ndata: %b\n\n" % to_json(error | {"type": "error", "error": error})
            self._scope["state"][STATUS] = response.status_code
            return await self._write(event, is_last=True)
        await self._begin(response.status_code, response.headers)
        await self._write(bytes(response.body), is_last=True)

    async def _stream(self, events: bytes, is_last: bool = False) -> None:
        if not self._has_begun:
            await self._begin(200, _EVENTS)
        await self._write(events, is_last)

    async def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._has_begun = True
        self._scope["state"][STATUS] = status
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, data: bytes, is_last: bool) -> None:
        self._has_ended = is_last
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
