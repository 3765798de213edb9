"""The pool. Joining and listing take the plane's key; the rest takes the token that joining gives."""

from fastapi import APIRouter, Depends, HTTPException
from sqlalchemy import select
from sqlalchemy.orm import Session

from flash.providers.pool_wire import Duties, Joining, Member, Poll, Welcome
from flash.server import pool_members
from flash.server.lifecycle import hash_token
from flash.server.pool_tables import MemberRow
from flash.server.routes.access import ThePlane, Token, require_key

router = APIRouter(prefix="/pool")


def require_member(plane: ThePlane, token: Token) -> None:
    """Before the body is judged. The transaction that acts looks the member up again."""
    with plane.sessions.begin() as session:
        _member_of(session, token)


@router.get("/members", dependencies=[Depends(require_key)])
def list_members(plane: ThePlane) -> list[Member]:
    with plane.sessions.begin() as session:
        return [pool_members.view_member(session, one, plane.clock()) for one in pool_members.all_members(session)]


@router.post("/members", dependencies=[Depends(require_key)])
def join(plane: ThePlane, joining: Joining) -> Welcome:
    with plane.sessions.begin() as session:
        return Welcome(token=pool_members.join(session, joining, plane.clock()))


@router.post("/polls", dependencies=[Depends(require_member)])
def post_poll(plane: ThePlane, token: Token, poll: Poll) -> Duties:
    with plane.sessions.begin() as session:
        return pool_members.answer(session, _member_of(session, token), poll, plane.clock())


@router.delete("/membership")
def leave(plane: ThePlane, token: Token) -> None:
    with plane.sessions.begin() as session:
        pool_members.leave(session, _member_of(session, token))


def _member_of(session: Session, token: str) -> MemberRow:
    member = session.scalar(select(MemberRow).where(MemberRow.token_hash == hash_token(token)).with_for_update())
    if member is None:
        raise HTTPException(401, "this token belongs to no member of the pool", headers={"WWW-Authenticate": "Bearer"})
    return member
