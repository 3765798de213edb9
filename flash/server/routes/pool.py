"""The pool. A member gets any organisation's code and secrets, so only operators give out member keys."""

from flash.providers.pool_wire import Duties, Joining, Member, Poll, Welcome
from flash.server import pool_members
from flash.server.routes.access import Joiner, MemberHash, Onlooker, ThePlane, gated_router, member_of

router = gated_router("/pool")


@router.get("/members")
def list_members(plane: ThePlane, _: Onlooker) -> list[Member]:
    with plane.sessions.begin() as session:
        return [pool_members.view_member(session, one, plane.clock()) for one in pool_members.all_members(session)]


@router.post("/members")
def join(plane: ThePlane, caller: Joiner, joining: Joining) -> Welcome:
    with plane.sessions.begin() as session:
        return pool_members.join(session, caller, joining, plane.clock())


@router.post("/polls")
def post_poll(plane: ThePlane, token: MemberHash, poll: Poll) -> Duties:
    with plane.sessions.begin() as session:
        return pool_members.answer(session, plane.vault, member_of(session, token), poll, plane.clock())


@router.delete("/membership")
def leave(plane: ThePlane, token: MemberHash) -> None:
    with plane.sessions.begin() as session:
        pool_members.leave(session, member_of(session, token))
