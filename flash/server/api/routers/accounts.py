"""Who the caller is; organisations, keys and projects."""

from datetime import datetime

from fastapi import Response
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from flash.core.accounts import (
    FoundedOrg,
    Identity,
    IssuedKey,
    Key,
    Limits,
    NewKey,
    NewOrg,
    NewProject,
    Org,
    Project,
    Scope,
)
from flash.core.errors import ConflictError, ForbiddenError
from flash.server.accounts import keys
from flash.server.accounts.keys import Caller
from flash.server.api.auth import Admin, Operator, OperatorReader, Reader, ThePlane, Writer, authenticated_router
from flash.server.api.pagination import PAGED, ThePage
from flash.server.billing.quotas import Quota, billed_this_month
from flash.server.db.tables.accounts import KeyRow, OrgRow, ProjectRow
from flash.server.pool import members

router = authenticated_router()


@router.get("/me")
def get_identity(plane: ThePlane, caller: Reader) -> Identity:
    """Whose key this is."""
    with plane.reads.begin() as session:
        org = _view_org(session, keys.find_org(session, caller.org), plane.clock())
    return Identity(
        org=org, key_id=caller.key_id, key_name=caller.key_name, scope=caller.scope, operator=caller.is_operator
    )


@router.post("/orgs", status_code=201)
def create_org(plane: ThePlane, _: Operator, new: NewOrg) -> FoundedOrg:
    """Creates an organisation. The answer has its first admin key, which is not shown again."""
    now = plane.clock()
    org = OrgRow(**new.model_dump(), created_at=now)
    try:
        with plane.sessions.begin() as session:
            session.add(org)
            session.flush()
            key = keys.issue_key(session, org.name, "first admin key", Scope.ADMIN, now)
            return FoundedOrg(**_view_org(session, org, now).model_dump(), admin_key=key)
    except IntegrityError:
        raise ConflictError(f"there is an organisation `{new.name}` already") from None


@router.get("/orgs", response_model=list[Org], responses=PAGED)
def list_orgs(plane: ThePlane, _: OperatorReader, page: ThePage) -> Response:
    """Every organisation, by name."""
    return page.answer(select(OrgRow), [OrgRow.name], lambda session, org: _view_org(session, org, plane.clock()))


@router.patch("/orgs/{name}")
def set_limits(plane: ThePlane, _: Operator, name: str, limits: Limits) -> Org:
    """Changes an organisation's monthly budget or GPU quota."""
    with plane.sessions.begin() as session:
        org = keys.find_org(session, name, lock=True)
        for key, value in limits.model_dump(exclude_unset=True).items():
            setattr(org, key, value)
        return _view_org(session, org, plane.clock())


@router.post("/keys", status_code=201)
def create_key(plane: ThePlane, caller: Admin, new: NewKey) -> IssuedKey:
    """Creates an API key, which is not shown again."""
    with plane.sessions.begin() as session:
        org = keys.find_org(session, _whose(caller, new.org))
        return keys.issue_key(session, org.name, new.name, new.scope, plane.clock())


@router.get("/keys", response_model=list[Key], responses=PAGED)
def list_keys(plane: ThePlane, caller: Admin, page: ThePage, org: str | None = None) -> Response:
    """An organisation's keys, oldest first."""
    with plane.reads.begin() as session:
        own = select(KeyRow).where(KeyRow.org == keys.find_org(session, _whose(caller, org)).name)
    return page.answer(own, [KeyRow.created_at, KeyRow.id], lambda _, key: keys.view_key(key))


@router.delete("/keys/{key_id}")
def revoke_key(plane: ThePlane, caller: Admin, key_id: str) -> Key:
    """Revokes a key at once, on every replica. Runs that it submitted go on; members that joined with it leave."""
    with plane.sessions.begin() as session:
        key = keys.revoke_key(session, caller, key_id, plane.clock())
        if key.scope is Scope.MEMBER:
            members.dismiss(session, key.id)
        return key


@router.post("/projects", status_code=201)
def create_project(plane: ThePlane, caller: Writer, new: NewProject) -> Project:
    """Creates a project. One that exists is returned, with the description replaced if one is given."""
    with plane.sessions.begin() as session:
        project = keys.use_project(session, caller.org, new.name, plane.clock())
        project.description = new.description or project.description
        return _view_project(session, project)


@router.get("/projects", response_model=list[Project], responses=PAGED)
def list_projects(caller: Reader, page: ThePage) -> Response:
    """The projects, by name."""
    return page.answer(select(ProjectRow).where(ProjectRow.org == caller.org), [ProjectRow.name], _view_project)


def _whose(caller: Caller, org: str | None) -> str:
    if org and org != caller.org and not caller.is_operator:
        raise ForbiddenError("only the server's operators manage the keys of another organisation")
    return org or caller.org


def _view_org(session: Session, org: OrgRow, now: datetime) -> Org:
    stored = {name: getattr(org, name) for name in ("name", "monthly_budget_usd", "max_gpus", "created_at")}
    spent_usd = billed_this_month(session, org.name, now)
    return Org(**stored, spent_usd=spent_usd, gpus_in_use=Quota.of(session, org, now).gpus)


def _view_project(_: Session, project: ProjectRow) -> Project:
    return Project.model_validate(project, from_attributes=True)
