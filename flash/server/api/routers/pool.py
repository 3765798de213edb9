"""The pool. A member gets any organisation's code and secrets, so only operators give out member keys."""

from flash.providers.pool_protocol import JoinRequest, JoinResponse, PollRequest, PollResponse, PoolMember
from flash.server.api.auth import MemberHash, MemberKey, OperatorReader, ThePlane, authenticated_router, member_of
from flash.server.pool import members

router = authenticated_router("/pool")


@router.get("/members")
def list_members(plane: ThePlane, _: OperatorReader) -> list[PoolMember]:
    """The machines that have joined the pool."""
    with plane.sessions.begin() as session:
        return [members.view_member(session, one, plane.clock()) for one in members.all_members(session)]


@router.post("/members")
def join(plane: ThePlane, caller: MemberKey, joining: JoinRequest) -> JoinResponse:
    """Adds a machine to the pool."""
    with plane.sessions.begin() as session:
        return members.join(session, caller, joining, plane.clock())


@router.post("/polls")
def post_poll(plane: ThePlane, token: MemberHash, poll: PollRequest) -> PollResponse:
    """A member's heartbeat. The answer says which workers to start and to stop."""
    with plane.sessions.begin() as session:
        return members.answer(session, plane.vault, member_of(session, token), poll, plane.clock())


@router.delete("/membership")
def leave(plane: ThePlane, token: MemberHash) -> None:
    """Takes the calling member out of the pool."""
    with plane.sessions.begin() as session:
        members.leave(session, member_of(session, token))
