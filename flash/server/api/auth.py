"""Authentication and authorisation. Every route names one Authenticator, which runs before the body is read."""

import secrets
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param
from sqlalchemy import exists, select
from sqlalchemy.orm import Session
from starlette.datastructures import State
from starlette.requests import HTTPConnection

from flash.core.accounts import OPERATORS, Scope
from flash.core.errors import ForbiddenError, RefusedError
from flash.core.events import MOST_JSON_BYTES
from flash.server.accounts.keys import Caller, find_caller, hash_token
from flash.server.accounts.worker_tokens import WorkerIdentity, find_worker
from flash.server.api.body import JsonRequest
from flash.server.api.errors import DOCUMENTED
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.accounts import KeyRow
from flash.server.db.tables.pool import MemberRow

MOST_CACHED_TOKENS = 20_000


class Authenticator(HTTPBearer):
    """A route's dependency that turns a token into its owner. `admit` does that, or raises."""

    access = ""
    """As the OpenAPI document has it, under `x-access`."""

    def __init__(self, scheme: str) -> None:
        super().__init__(scheme_name=scheme)

    def admit(self, plane: ControlPlane, token: str) -> Any:
        raise NotImplementedError

    async def authenticate(self, state: State, token: str) -> Any:
        return await to_thread.run_sync(self.admit, state.plane, token)

    async def __call__(self, request: Request) -> Any:
        return request.state.admitted


class KeyAuth(Authenticator):
    """Accepts an API key that has a scope."""

    def __init__(self, scope: Scope, operators_only: bool = False) -> None:
        super().__init__("key")
        self._scope = scope
        self._operators_only = operators_only
        self.access = f"operator-{scope}" if operators_only else scope.value

    def admit(self, plane: ControlPlane, token: str) -> Caller:
        with plane.reads.begin() as session:
            caller = find_caller(session, token)
            hashed = hash_token(token)
            is_own = not caller and token and secrets.compare_digest(hashed, hash_token(plane.api_key))
            # FLASH_API_KEY is also the client's variable. A stored key that the operator's shell held gains nothing.
            if is_own and not session.scalar(select(KeyRow.id).where(KeyRow.token_hash == hashed)):
                caller = Caller(OPERATORS, Scope.ADMIN, None, "the plane's own")  # Programs read this name.
        if caller is None:
            raise RefusedError("the API key is missing, wrong or revoked; set FLASH_API_KEY, or use `flash login`")
        if self._operators_only and caller.org != OPERATORS:
            raise ForbiddenError(f"this is for the server's operators: use a key of the organisation `{OPERATORS}`")
        if not caller.scope.allows(self._scope):
            raise ForbiddenError(f"this needs a key with the scope `{self._scope}`, and this one has `{caller.scope}`")
        return caller


class WorkerAuth(Authenticator):
    """Accepts the token of a live attempt."""

    access = "worker"

    def admit(self, plane: ControlPlane, token: str) -> WorkerIdentity:
        with plane.reads.begin() as session:
            return find_worker(session, token)


class CachedWorkerAuth(WorkerAuth):
    """Caches a worker's token, since reports are many and their transaction checks the attempt anyway."""

    async def authenticate(self, state: State, token: str) -> WorkerIdentity:
        cache = state.worker_tokens
        hashed = hash_token(token)
        worker = cache.get(hashed)
        if not worker:
            if len(cache) >= MOST_CACHED_TOKENS:
                del cache[next(iter(cache))]
            worker = cache[hashed] = await super().authenticate(state, token)
        return worker


class MemberAuth(Authenticator):
    """Accepts the token of a pool's member."""

    access = "member"

    def admit(self, plane: ControlPlane, token: str) -> str:
        hashed = hash_token(token)
        with plane.reads.begin() as session:
            member_of(session, hashed, lock=False)
        return hashed


def member_of(session: Session, token_hash: str, lock: bool = True) -> MemberRow:
    """The pool's member with that token, unless the key that it joined with is revoked."""
    is_revoked = exists().where(KeyRow.id == MemberRow.key_id, KeyRow.revoked_at.is_not(None))
    query = select(MemberRow).where(MemberRow.token_hash == token_hash, ~is_revoked)
    if member := session.scalar(query.with_for_update() if lock else query):
        return member
    raise RefusedError("this token belongs to no member of the pool")


def token_of(request: HTTPConnection) -> str:
    """The bearer token, or the `X-Api-Key` that Anthropic's client sends."""
    scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
    return token if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")


class AuthenticatedRoute(APIRoute):
    """A route that applies the rate limit, authenticates, and only then reads a bounded body."""

    most_json_bytes = MOST_JSON_BYTES

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        (auth,) = [one.call for one in self.dependant.dependencies if isinstance(one.call, Authenticator)]
        self.openapi_extra = {**(self.openapi_extra or {}), "x-access": auth.access}

        async def admit_and_handle(request: Request) -> Response:
            token = token_of(request)
            state = request.app.state
            state.rate_limiter.refuse_if_empty(token)
            request.state.admitted = await auth.authenticate(state, token)
            state.rate_limiter.spend(token)
            if self.body_field:
                request = JsonRequest(request.scope, request.receive)
                await request.read(self.most_json_bytes)
            return await handle(request)

        return admit_and_handle


def authenticated_router(prefix: str = "") -> APIRouter:
    """A router whose routes must each depend on one Authenticator."""
    return APIRouter(prefix=prefix, route_class=AuthenticatedRoute, responses=DOCUMENTED)


async def _plane(request: Request) -> ControlPlane:
    return request.app.state.plane


ThePlane = Annotated[ControlPlane, Depends(_plane)]
Reader = Annotated[Caller, Depends(KeyAuth(Scope.READ))]
Writer = Annotated[Caller, Depends(KeyAuth(Scope.WRITE))]
Admin = Annotated[Caller, Depends(KeyAuth(Scope.ADMIN))]
OperatorReader = Annotated[Caller, Depends(KeyAuth(Scope.READ, operators_only=True))]
Operator = Annotated[Caller, Depends(KeyAuth(Scope.ADMIN, operators_only=True))]
MemberKey = Annotated[Caller, Depends(KeyAuth(Scope.MEMBER, operators_only=True))]
TheWorker = Annotated[WorkerIdentity, Depends(WorkerAuth("worker"))]
ReportingWorker = Annotated[WorkerIdentity, Depends(CachedWorkerAuth("worker"))]
MemberHash = Annotated[str, Depends(MemberAuth("member"))]
