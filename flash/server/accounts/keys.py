"""Organisations, their keys and their projects."""

import hashlib
import secrets
import uuid
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import bindparam, or_, select
from sqlalchemy.orm import Session

from flash.core.accounts import OPERATORS, IssuedKey, Key, Scope
from flash.core.errors import ConflictError, InputError, NotFoundError
from flash.server.db.engine import insert_or
from flash.server.db.tables.accounts import KeyRow, OrgRow, ProjectRow

_BY_HASH = select(KeyRow.org, KeyRow.scope, KeyRow.id, KeyRow.name).where(
    KeyRow.token_hash == bindparam("hash"), KeyRow.revoked_at.is_(None)
)


@dataclass(frozen=True)
class Caller:
    """The organisation and the API key behind a request."""

    org: str
    scope: Scope
    key_id: str | None
    key_name: str

    @property
    def is_operator(self) -> bool:
        return self.org == OPERATORS and self.scope is Scope.ADMIN


def hash_token(token: str) -> str:
    """What is stored in place of a key or a token."""
    return hashlib.sha256(token.encode()).hexdigest()


def find_caller(session: Session, key: str) -> Caller | None:
    """Whose API key it is. None if it is unknown or revoked."""
    row = session.execute(_BY_HASH, {"hash": hash_token(key)}).first()
    return Caller(org=row.org, scope=row.scope, key_id=row.id, key_name=row.name) if row else None


def find_org(session: Session, name: str, lock: bool = False) -> OrgRow:
    """The organisation, which must exist."""
    org = session.get(OrgRow, name, with_for_update={"key_share": True} if lock else None)
    if org is None:
        raise NotFoundError(f"there is no organisation `{name}`; `flash orgs list` shows the names")
    return org


def issue_key(session: Session, org: str, name: str, scope: Scope, now: datetime) -> IssuedKey:
    """Creates an API key, and stores only its hash."""
    if scope is Scope.MEMBER and org != OPERATORS:
        raise InputError(f"scope: a member gets every organisation's runs, so only `{OPERATORS}` has member keys")
    key = f"flash_{secrets.token_urlsafe(32)}"
    row = KeyRow(id=f"key-{secrets.token_hex(6)}", org=org, name=name, scope=scope, created_at=now)
    row.token_hash = hash_token(key)
    row.ends_with = key[-4:]
    session.add(row)
    return IssuedKey(key=key, **view_key(row).model_dump())


def has_admin_key(session: Session, org: str, besides: str = "") -> bool:
    """Whether it has a valid admin key, other than the one with the id `besides`."""
    admins = select(KeyRow.id).where(KeyRow.org == org, KeyRow.scope == Scope.ADMIN, KeyRow.revoked_at.is_(None))
    return bool(session.scalar(admins.where(KeyRow.id != besides).limit(1)))


def revoke_key(session: Session, caller: Caller, key_id: str, now: datetime) -> Key:
    """Revokes a key, unless the caller's organisation would be left without an admin."""
    row = session.get(KeyRow, key_id)
    if row is None or not (row.org == caller.org or caller.is_operator):
        raise NotFoundError(f"there is no key `{key_id}`; `flash keys list` shows the ids")
    find_org(session, row.org, lock=True)  # Two admins must not revoke each other at once.
    if row.org == caller.org and caller.key_id and not has_admin_key(session, row.org, besides=row.id):
        raise ConflictError("this is the organisation's last admin key; create another before revoking it")
    row.revoked_at = row.revoked_at or now
    return view_key(row)


def view_key(row: KeyRow) -> Key:
    """A key as the API shows it."""
    return Key.model_validate(row, from_attributes=True)


def find_project(session: Session, org: str, name_or_id: str) -> ProjectRow | None:
    """The organisation's project with that name or id."""
    named = or_(ProjectRow.id == name_or_id, ProjectRow.name == name_or_id)
    return session.scalar(select(ProjectRow).where(ProjectRow.org == org, named).order_by(ProjectRow.created_at))


def use_project(session: Session, org: str, name_or_id: str, now: datetime) -> ProjectRow:
    """Finds a project or creates it, so a spec can carry any label."""
    project = find_project(session, org, name_or_id)
    if not project:
        values = {"id": str(uuid.uuid4()), "org": org, "name": name_or_id, "description": "", "created_at": now}
        insert_or(session, ProjectRow, values)
        project = find_project(session, org, name_or_id)
    assert project
    return project
