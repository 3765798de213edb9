"""Organisations, with their projects and keys."""

from datetime import datetime

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from flash.core.accounts import Scope
from flash.server.db.columns import Base


class OrgRow(Base):
    """Never renamed or deleted, so other tables name it without a foreign key."""

    __tablename__ = "orgs"

    name: Mapped[str] = mapped_column(primary_key=True)
    monthly_budget_usd: Mapped[float | None]
    max_gpus: Mapped[int | None]
    served_at: Mapped[datetime | None]
    """When it last got a machine."""
    created_at: Mapped[datetime]


class ProjectRow(Base):
    """A label of an organisation's runs and environments."""

    __tablename__ = "projects"
    __table_args__ = (UniqueConstraint("org", "name"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    org: Mapped[str] = mapped_column(ForeignKey("orgs.name"))
    name: Mapped[str]
    description: Mapped[str]
    created_at: Mapped[datetime]


class KeyRow(Base):
    """A key is 256 random bits, so a plain hash is as hard to reverse as a slow one."""

    __tablename__ = "keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    org: Mapped[str] = mapped_column(ForeignKey("orgs.name"), index=True)
    name: Mapped[str]
    scope: Mapped[Scope]
    token_hash: Mapped[str] = mapped_column(unique=True)
    ends_with: Mapped[str]
    created_at: Mapped[datetime]
    revoked_at: Mapped[datetime | None]
