"""All of the plane's state. A change here needs a migration in migrations/versions/."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, DateTime, Dialect, Enum, ForeignKey, Index, MetaData, TypeDecorator, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from flash.core.machines import Placement
from flash.core.states import AttemptState, MachineState, Reason, RunState


def now() -> datetime:
    return datetime.now(UTC)


class UtcTime(TypeDecorator[datetime]):
    """SQLite forgets time zones."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.astimezone(UTC) if value and value.tzinfo else value

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value and not value.tzinfo else value


class Base(DeclarativeBase):
    # Named constraints can be altered later, also on SQLite.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )
    type_annotation_map = {  # noqa: RUF012
        dict[str, Any]: JSON,
        list[Any]: JSON,
        datetime: UtcTime,
        StrEnum: Enum(StrEnum, native_enum=False, length=32, values_callable=lambda kind: [x.value for x in kind]),
    }


class PlaneRow(Base):
    """One row. Its random id is in the name of every machine, which tells this plane's from anyone else's."""

    __tablename__ = "plane"

    id: Mapped[str] = mapped_column(primary_key=True)


class RunRow(Base):
    __tablename__ = "runs"

    id: Mapped[str] = mapped_column(primary_key=True)
    spec: Mapped[dict[str, Any]]
    package: Mapped[str]
    device: Mapped[str | None]
    state: Mapped[RunState] = mapped_column(default=RunState.QUEUED, index=True)
    reason: Mapped[Reason | None]
    message: Mapped[str | None]
    retries: Mapped[int] = mapped_column(default=0)
    step: Mapped[int] = mapped_column(default=0)
    steps: Mapped[int | None]
    progress: Mapped[dict[str, Any] | None]
    latest_metrics: Mapped[dict[str, Any] | None]
    verdict: Mapped[dict[str, Any] | None]
    verdict_files: Mapped[dict[str, Any]] = mapped_column(default=dict)
    created_at: Mapped[datetime] = mapped_column(default=now)
    ended_at: Mapped[datetime | None]
    providers: Mapped[list[Any]] = mapped_column(server_default='["local"]')
    profile: Mapped[dict[str, Any] | None]
    hf_token: Mapped[str | None]
    waiting: Mapped[str | None]
    out_of_memory: Mapped[list[Any]] = mapped_column(server_default="[]")
    """The Placements that ran out."""
    resumed_at: Mapped[datetime | None]
    allowance: Mapped[dict[str, Any]] = mapped_column(server_default="{}")
    """Caps that replace the spec's."""
    counted_from: Mapped[int] = mapped_column(server_default="1")
    """The first attempt since the run was last resumed. Earlier ones do not count against its caps."""

    attempts: Mapped[list["AttemptRow"]] = relationship(back_populates="run", order_by="AttemptRow.number")
    checkpoints: Mapped[list["CheckpointRow"]] = relationship(back_populates="run", order_by="CheckpointRow.step")
    secrets: Mapped[list["SecretRow"]] = relationship(cascade="all, delete-orphan")


class SecretRow(Base):
    """Kept until its run is done, since one that failed or was cancelled may be resumed."""

    __tablename__ = "secrets"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class EnvironmentRow(Base):
    """One version of a pushed environment. No run refers to it: each has a copy in its package."""

    __tablename__ = "environments"

    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(primary_key=True)
    archive: Mapped[str]
    entry: Mapped[str]
    file_count: Mapped[int]
    size: Mapped[int]
    project: Mapped[str | None]
    pushed_at: Mapped[datetime]


class AttemptRow(Base):
    __tablename__ = "attempts"
    __table_args__ = (UniqueConstraint("run_id", "number"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"))
    number: Mapped[int]
    token_hash: Mapped[str] = mapped_column(unique=True)
    state: Mapped[AttemptState] = mapped_column(default=AttemptState.STARTING, index=True)
    reason: Mapped[Reason | None]
    message: Mapped[str | None]
    from_step: Mapped[int]
    events_received: Mapped[int] = mapped_column(default=0)
    started_at: Mapped[datetime] = mapped_column(default=now)
    heard_at: Mapped[datetime] = mapped_column(default=now)
    stop_asked_at: Mapped[datetime | None]
    ended_at: Mapped[datetime | None]
    cap: Mapped[Reason | None]
    """The cap for which the stop was asked. Without one, the run was cancelled."""

    run: Mapped[RunRow] = relationship(back_populates="attempts")
    machine: Mapped["MachineRow"] = relationship(back_populates="attempt")


class MachineRow(Base):
    """Committed before the provider is called, and closed only when the provider no longer lists it."""

    __tablename__ = "machines"

    name: Mapped[str] = mapped_column(primary_key=True)
    attempt_id: Mapped[int] = mapped_column(ForeignKey("attempts.id"), index=True)
    provider: Mapped[str]
    hourly_usd: Mapped[float]
    """While it runs."""
    state: Mapped[MachineState] = mapped_column(default=MachineState.REQUESTED, index=True)
    reason: Mapped[Reason | None]
    created_at: Mapped[datetime] = mapped_column(default=now)
    ended_at: Mapped[datetime | None]
    placement: Mapped[dict[str, Any] | None]
    billing_seconds: Mapped[int] = mapped_column(server_default="1")
    missing_since: Mapped[datetime | None]
    """The first of the latest listings, all of which left it out."""
    problem: Mapped[str | None]

    attempt: Mapped[AttemptRow] = relationship(back_populates="machine")
    charges: Mapped[list["ChargeRow"]] = relationship(
        cascade="all, delete-orphan", order_by="ChargeRow.id", lazy="selectin"
    )

    @property
    def placed(self) -> Placement | None:
        """None for a machine from before placements were recorded."""
        return Placement.model_validate(self.placement) if self.placement else None


class ChargeRow(Base):
    """A stretch of a machine's life at one rate."""

    __tablename__ = "charges"

    id: Mapped[int] = mapped_column(primary_key=True)
    machine_name: Mapped[str] = mapped_column(ForeignKey("machines.name"), index=True)
    instance: Mapped[str | None]
    """The provider's id, once it has been listed. A provider can make two machines of one order."""
    hourly_usd: Mapped[float]
    began_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]


class CheckpointRow(Base):
    __tablename__ = "checkpoints"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    final: Mapped[bool]
    files: Mapped[dict[str, Any]]
    created_at: Mapped[datetime] = mapped_column(default=now)

    run: Mapped[RunRow] = relationship(back_populates="checkpoints")


class StepRow(Base):
    __tablename__ = "steps"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    metrics: Mapped[dict[str, Any]]


class LogRow(Base):
    __tablename__ = "logs"
    __table_args__ = (Index(None, "run_id", "id"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"))
    time: Mapped[datetime] = mapped_column(default=now)
    level: Mapped[str]
    text: Mapped[str]
