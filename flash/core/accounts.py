"""The bodies of the routes for organisations, projects and keys."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

# The organisation of those who run the server.
OPERATORS = "default"

OrgName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9-]{0,38}$")]
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class Scope(StrEnum):
    """Read, write and admin each allow all that the ones before do. A member key can only join the pool."""

    READ = "read"
    WRITE = "write"
    ADMIN = "admin"
    MEMBER = "member"

    def allows(self, needed: "Scope") -> bool:
        return self in (needed, Scope.ADMIN) or (self is Scope.WRITE and needed is Scope.READ)


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Limits(_StrictModel):
    """Null is no limit. In a change, what is left out stays as it is."""

    monthly_budget_usd: float | None = Field(default=None, ge=0, le=10**12)
    max_gpus: int | None = Field(default=None, ge=0, le=10**6)


class NewOrg(Limits):
    """A request for an organisation."""

    name: OrgName


class Org(BaseModel):
    """An organisation, with its limits and what it uses of them."""

    name: str
    monthly_budget_usd: float | None
    max_gpus: int | None
    spent_usd: float
    """In this calendar month, by UTC."""
    gpus_in_use: int
    created_at: datetime


class NewKey(_StrictModel):
    """A request for an API key."""

    name: Label
    scope: Scope = Scope.WRITE
    org: OrgName | None = None
    """The caller's own, unless an operator names another."""


class Key(BaseModel):
    """An API key, without its secret."""

    id: str
    org: str
    name: str
    scope: Scope
    ends_with: str
    created_at: datetime
    revoked_at: datetime | None


class IssuedKey(Key):
    """A new API key, with its secret."""

    key: str = Field(repr=False)
    """Shown this once. The server keeps only its hash."""


class FoundedOrg(Org):
    """A new organisation, with its first admin key."""

    admin_key: IssuedKey


class Identity(BaseModel):
    """Whose key made the request, and what it may do."""

    org: Org
    key_id: str | None
    """Null for the key that the server was started with."""
    key_name: str
    scope: Scope
    operator: bool


class NewProject(_StrictModel):
    """A request for a project."""

    name: Label
    description: str = Field(default="", max_length=2000)


class Project(BaseModel):
    """A label under which runs and environments are grouped."""

    id: str
    name: str
    description: str
    created_at: datetime
