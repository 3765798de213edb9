"""Members join the pool, poll it and leave it."""

import secrets
from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from flash import __version__
from flash.core.accounts import OPERATORS, IssuedKey, Scope
from flash.core.errors import ConflictError
from flash.providers.pool_protocol import JoinRequest, JoinResponse, PollRequest, PollResponse, PoolMember, StartOrder
from flash.server.accounts.keys import Caller, hash_token, issue_key
from flash.server.db.tables.accounts import KeyRow
from flash.server.db.tables.pool import QUIET, MemberRow, PoolMachineRow
from flash.server.storage.encryption import Vault


def all_members(session: Session) -> Sequence[MemberRow]:
    """Locked, in order of name."""
    return session.scalars(select(MemberRow).order_by(MemberRow.name).with_for_update()).all()


def machines_of(session: Session, member: MemberRow) -> Sequence[PoolMachineRow]:
    """The member's workers, oldest first."""
    own = select(PoolMachineRow).where(PoolMachineRow.member == member.name)
    return session.scalars(own.order_by(PoolMachineRow.created_at)).all()


def join(session: Session, caller: Caller, request: JoinRequest, now: datetime) -> JoinResponse:
    """One that returns keeps its workers. One that comes with an operator's key is given a member key."""
    if request.version != __version__:
        raise ConflictError(
            f"this machine has Flash {request.version} and the server has {__version__}; install the server's version"
        )
    # Keys are locked before members, as when one is revoked.
    issued = _replace_key(session, request.name, now) if caller.is_operator else None
    for other in all_members(session):
        if not other.is_quiet(now):
            _require_no_clash(request, other)
    token = secrets.token_urlsafe(32)
    member = session.get(MemberRow, request.name) or MemberRow(name=request.name)
    for field in ("identity", "version", "memory_gib", "cpu_runs", "hourly_usd", "gang_address"):
        setattr(member, field, getattr(request, field))
    member.card_list = [gpu.model_dump() for gpu in request.cards]
    member.token_hash = hash_token(token)
    member.last_poll = 0
    member.joined_at = now
    member.key_id = issued.id if issued else caller.key_id
    member.hear(now)
    session.add(member)
    for machine in machines_of(session, member):
        if machine.variables is not None and not set(machine.cards) <= {gpu.uuid for gpu in request.cards}:
            machine.fail(f"the pool member {member.name} came back without the GPUs for it")
    return JoinResponse(token=token, key=issued.key if issued else None)


def answer(session: Session, vault: Vault, member: MemberRow, poll: PollRequest, now: datetime) -> PollResponse:
    """It names all that is still to be done, so an answer that gets lost costs nothing."""
    response = PollResponse(version=__version__)
    if poll.number < member.last_poll:
        return response
    member.last_poll = poll.number
    member.hear(now)
    workers = {worker.name: worker for worker in poll.workers}
    for machine in machines_of(session, member):
        if worker := workers.pop(machine.name, None):
            machine.variables = None
            if worker.failure:
                machine.fail(f"{worker.failure} on the pool member {member.name}")
            if machine.ending:
                response.end.append(machine.name)
        elif machine.ending:
            session.delete(machine)
        elif machine.variables is not None:
            variables = {name: vault.open(value) for name, value in machine.variables.items()}
            response.start.append(StartOrder(name=machine.name, cards=machine.cards, variables=variables))
        else:
            machine.fail(f"the pool member {member.name} no longer has its worker")
    response.end += workers  # Given up for lost while the member was away.
    return response


def leave(session: Session, member: MemberRow) -> None:
    """Remove the member, and fail its workers."""
    for machine in machines_of(session, member):
        machine.fail(f"the pool member {member.name} left")
    session.delete(member)


def dismiss(session: Session, key_id: str) -> None:
    """Removes the members that joined with a key which is revoked. Their runs go on elsewhere."""
    for member in all_members(session):
        if member.key_id == key_id:
            leave(session, member)


def view_member(session: Session, member: MemberRow, now: datetime) -> PoolMember:
    """The member as the API shows it."""
    machines = machines_of(session, member)
    outdated = member.version != __version__
    held = {uuid for machine in machines for uuid in machine.cards}
    return PoolMember(
        **{name: getattr(member, name) for name in ("name", "cards", "hourly_usd", "version", "joined_at", "heard_at")},
        key_id=member.key_id,
        gang_address=member.gang_address,
        state="silent" if member.is_quiet(now) else "outdated" if outdated else "busy" if machines else "idle",
        free_cards=sum(gpu.uuid not in held for gpu in member.cards),
        machines=[machine.name for machine in machines],
    )


def _replace_key(session: Session, member: str, now: datetime) -> IssuedKey:
    """The key that it was last given is revoked, so that restarts leave none lying about."""
    name = f"pool member {member}"
    earlier = update(KeyRow).where(KeyRow.scope == Scope.MEMBER, KeyRow.name == name, KeyRow.revoked_at.is_(None))
    session.execute(earlier.values(revoked_at=now))
    return issue_key(session, OPERATORS, name, Scope.MEMBER, now)


def _require_no_clash(request: JoinRequest, other: MemberRow) -> None:
    if other.name == request.name:
        if other.identity != request.identity:
            raise ConflictError(
                f"another machine is in the pool as `{other.name}`; choose a --name, or, if that one has just died, "
                f"try again in {QUIET.seconds} s"
            )
    elif {gpu.uuid for gpu in other.cards} & {gpu.uuid for gpu in request.cards}:
        raise ConflictError(
            f"`{other.name}` has already brought some of these GPUs; give each its own with CUDA_VISIBLE_DEVICES"
        )
