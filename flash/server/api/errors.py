"""Every failure is answered as `{"detail": ..., "code": ...}`."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from flash.common.tunnel import CONTEXT_EXCEEDED
from flash.core.errors import DiskFullError, FlashError, FolderNeededError, StorageError, first_line
from flash.core.wire import Error

STATUSES = {
    "bad_request": 400,
    "unauthorized": 401,
    "over_budget": 402,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "conflict": 409,
    "too_large": 413,
    "bad_range": 416,
    "invalid": 422,
    "folder_needed": 422,
    "too_many_requests": 429,
    "internal": 500,
    "unavailable": 503,
    "storage": 507,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_KINDS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
MOST_PROBLEMS = 20
LONGEST_DETAIL = 8000

DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "The request was refused, and `code` tells why."},
    "5XX": {"model": Error, "description": "The server cannot answer now; try again."},
}

logger = logging.getLogger(__name__)


def error_response(code: str, detail: str, headers: dict[str, str] | None = None, **more: Any) -> JSONResponse:
    """The response for an error's code, with its status and headers."""
    status = STATUSES[code]
    detail = _shown(detail)
    return JSONResponse({"detail": detail, "code": code, **more}, status, _HEADERS.get(status, {}) | (headers or {}))


def error_response_for(request: Request, code: str, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    """As `error_response`, but under `/serve` in the form that the OpenAI and Anthropic clients expect."""
    cause = "bad_request" if code == "invalid" else code
    if not request.scope["path"].startswith("/v1/serve/"):
        return error_response("bad_request" if code == CONTEXT_EXCEEDED else code, detail, headers)
    code = "bad_request" if cause == CONTEXT_EXCEEDED else cause
    kind = _KINDS.get(STATUSES[code], "api_error" if STATUSES[code] >= 500 else "invalid_request_error")
    error = {"type": kind, "code": cause, "message": _shown(detail)}
    return error_response(code, detail, headers, type="error", error=error)


def _shown(detail: str) -> str:
    return detail[:LONGEST_DETAIL].encode(errors="replace").decode()  # It may quote what was sent.


def add_error_handlers(app: FastAPI) -> None:
    """Maps each expected exception to its response."""

    @app.exception_handler(FlashError)
    async def explain(request: Request, error: FlashError) -> JSONResponse:
        if isinstance(error, StorageError):
            logger.error("the artifact store failed: %s", error.__cause__)
        if isinstance(error, DiskFullError):
            return error_response(error.code, str(error), disk_full=True)
        if isinstance(error, FolderNeededError):
            return error_response(error.code, str(error), folders=error.folders)
        return error_response_for(request, error.code, str(error))

    @app.exception_handler(RequestValidationError)
    async def explain_body(request: Request, error: RequestValidationError) -> JSONResponse:
        problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:MOST_PROBLEMS])
        return error_response_for(request, "invalid", "\n".join(problems))

    @app.exception_handler(HTTPException)
    async def explain_route(request: Request, error: HTTPException) -> JSONResponse:
        code = next((code for code, status in STATUSES.items() if status == error.status_code), "bad_request")
        unknown = f"there is no route {request.method} {request.scope['path'][:200]}; /v1/openapi.json lists them"
        detail = unknown if error.status_code in (404, 405) else error.detail
        return error_response(code, detail, dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def explain_cut(*_: Any) -> JSONResponse:
        return error_response("bad_request", "the request's body was cut off")

    @app.exception_handler(exc.OperationalError)
    @app.exception_handler(exc.InterfaceError)
    @app.exception_handler(exc.InternalError)
    @app.exception_handler(exc.TimeoutError)
    async def explain_database(_: Request, error: Exception) -> JSONResponse:
        logger.warning("the database failed: %s", first_line(error))
        return error_response("unavailable", "the server's database is unavailable, full or overloaded; try again")
