"""Checkpoints that are deployed under a name."""

import zlib
from datetime import datetime
from typing import Any

from sqlalchemy import BigInteger, ForeignKey, Index, func, select
from sqlalchemy.orm import Mapped, Session, mapped_column, relationship

from flash.core.deployments import DeploymentState as State
from flash.core.states import RunState
from flash.core.wire import JobKind
from flash.server.db.columns import Base
from flash.server.db.tables.runs import RunRow

_LOCKS = 0x44657073


class DeploymentRow(Base):
    """One checkpoint under one name. Of a name's rows, at most one is ready, and one on its way."""

    __tablename__ = "deployments"
    __table_args__ = (Index("ix_deployments_name", "org", "name", "state"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    org: Mapped[str]
    name: Mapped[str]
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), index=True)
    step: Mapped[int]
    state: Mapped[State] = mapped_column(default=State.QUEUED)
    message: Mapped[str | None]
    base: Mapped[str]
    """A digest of all that must be the same for two deployments to share a host."""
    host_spec: Mapped[dict[str, Any]]
    """A ServingSpec. With the next three, what a new host is made from."""
    providers: Mapped[list[Any]]
    device: Mapped[str | None]
    hf_token: Mapped[str | None]
    """Encrypted."""
    idle_seconds: Mapped[float]
    max_cost_usd: Mapped[float] = mapped_column(server_default="0")
    """0 is no cap."""
    cost_usd: Mapped[float] = mapped_column(default=0.0, server_default="0")
    """Its share of all its hosts' machines."""
    host_id: Mapped[str | None] = mapped_column(ForeignKey("runs.id"), index=True)
    placed: Mapped[bool] = mapped_column(default=False, index=True)
    """Whether that host is to serve it now."""
    loaded_by: Mapped[int | None]
    """The attempt of that host in which it has passed its probe."""
    requests: Mapped[int] = mapped_column(BigInteger, default=0)
    prompt_tokens: Mapped[int] = mapped_column(BigInteger, default=0)
    completion_tokens: Mapped[int] = mapped_column(BigInteger, default=0)
    created_at: Mapped[datetime]
    used_at: Mapped[datetime]

    run: Mapped[RunRow] = relationship(foreign_keys=run_id)
    host: Mapped[RunRow | None] = relationship(foreign_keys=host_id)

    @property
    def checkpoint(self) -> str:
        return f"{self.run_id}/step-{self.step}"

    def unplace(self) -> None:
        self.placed = False
        self.loaded_by = None

    def end(self, state: State, message: str | None) -> None:
        self.state = state
        self.message = message
        self.hf_token = None
        self.unplace()


DEPLOYED = DeploymentRow.state.in_([State.QUEUED, State.SMOKE_TESTING, State.READY])
LISTED = DeploymentRow.state != State.UNDEPLOYED
LIVE_HOST = RunRow.state.in_([state for state in RunState if not state.ended]) & (RunRow.kind == JobKind.SERVING)


def lock_deployments(session: Session, org: str) -> None:
    """Locks an organisation's deployments. Call it before one is read to be changed, and before any run is locked."""
    if session.get_bind().dialect.name != "sqlite":
        session.execute(select(func.pg_advisory_xact_lock(_LOCKS, zlib.crc32(org.encode()) // 2)))
