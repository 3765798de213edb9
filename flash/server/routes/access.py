"""Who may call a route: the holder of the plane's key, or the worker of an attempt that is still going on."""

import secrets
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.core.states import AttemptState
from flash.server.lifecycle import hash_token
from flash.server.plane import Plane
from flash.server.tables import AttemptRow


def _plane(request: Request) -> Plane:
    return request.app.state.plane


def _token(given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]) -> str:
    return given.credentials if given else ""


ThePlane = Annotated[Plane, Depends(_plane)]
Token = Annotated[str, Depends(_token)]


def require_key(plane: ThePlane, token: Token) -> None:
    if not secrets.compare_digest(token.encode(), plane.api_key.encode()):
        raise _refusal("the API key is missing or wrong; set FLASH_API_KEY")


def attempt_of(session: Session, token: str) -> AttemptRow:
    """Call it inside the transaction that acts, so that an attempt cannot end between the check and the act."""
    attempt = session.scalar(select(AttemptRow).where(AttemptRow.token_hash == hash_token(token)))
    if attempt is None or attempt.state is AttemptState.ENDED:
        raise _refusal("this token belongs to no attempt that is still going on")
    return attempt


def _refusal(detail: str) -> HTTPException:
    return HTTPException(401, detail, headers={"WWW-Authenticate": "Bearer"})
