"""What every request passes: the Host check, the access log, the metrics, and an answer to any error at all."""

import logging
import secrets
import time
from collections.abc import Collection
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flash.server.accounts.keys import Caller
from flash.server.accounts.worker_tokens import WorkerIdentity
from flash.server.api.errors import error_response
from flash.server.metrics import PrometheusMetrics

# These come every few seconds, from each machine or probe.
_CHATTY = ("/v1/worker/reports", "/v1/worker/stock", "/v1/pool/polls", "/v1/health", "/v1/ready", "/v1/metrics")
# An answer whose status is known only at its end keeps it under this key of the request's state.
STATUS = "final_status"
HUNG_UP = 499

logger = logging.getLogger("flash.server.requests")


class RequestMiddleware:
    """Gives each request an id, and records its status and its latency."""

    def __init__(self, app: ASGIApp, metrics: PrometheusMetrics, hosts: Collection[str] | None) -> None:
        self._app = app
        self._metrics = metrics
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = secrets.token_hex(8)
        started = time.perf_counter()
        answered = False

        async def send_recorded(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                own = [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message.get("headers", []), *own]
                answered = True
                if STATUS not in scope.get("state", {}):
                    self._record(scope, request_id, message["status"], time.perf_counter() - started)
            await send(message)

        if self._hosts is not None and Headers(scope=scope).get("host", "").partition(":")[0] not in self._hosts:
            response = error_response("bad_request", "this server does not answer under that Host")
            return await response(scope, receive, send_recorded)
        try:
            await self._app(scope, receive, send_recorded)
        except Exception:
            logger.exception("a request failed", extra={"fields": {"request": request_id}})
            if not answered:  # Otherwise the answer is left unfinished, and its connection closed.
                detail = f"the server failed; its log has the cause, under request {request_id}"
                await error_response("internal", detail)(scope, receive, send_recorded)
        if status := scope.get("state", {}).get(STATUS):
            self._record(scope, request_id, status, time.perf_counter() - started)

    def _record(self, scope: Scope, request_id: str, status: int, seconds: float) -> None:
        # Labels must be few, whatever is sent.
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(method, route, status).observe(seconds)
        level = logging.DEBUG if route in _CHATTY and status < 400 else logging.INFO
        if logger.isEnabledFor(level):
            fields = {"request": request_id, "method": method, "path": scope["path"][:200], "status": status}
            match scope.get("state", {}).get("admitted"):
                case Caller(org=org, key_id=key):
                    fields |= {"org": org, "key": key}
                case WorkerIdentity(org=org, run=run):
                    fields |= {"org": org, "run": run}
            logger.log(level, "request", extra={"fields": fields | {"ms": round(1000 * seconds, 1)}})
