"""The pool's state."""

from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import JSON
from sqlalchemy.orm import Mapped, mapped_column

from flash.providers.host.gpus import InstalledGpu
from flash.server.db.columns import Base

# A member that has not polled for this long gets no new runs.
QUIET = timedelta(seconds=30)


class MemberRow(Base):
    """A machine that has joined the pool."""

    __tablename__ = "pool_members"

    name: Mapped[str] = mapped_column(primary_key=True)
    identity: Mapped[str]
    token_hash: Mapped[str] = mapped_column(unique=True)
    key_id: Mapped[str | None]
    """The member key that it joined with. None if it joined before there were any."""
    version: Mapped[str]
    card_list: Mapped[list[dict[str, Any]]] = mapped_column(JSON)
    memory_gib: Mapped[float]
    cpu_runs: Mapped[int]
    hourly_usd: Mapped[float]
    gang_address: Mapped[str | None]
    """Where the other members of a gang reach it. Without one, it joins none."""
    last_poll: Mapped[int]
    joined_at: Mapped[datetime]
    heard_at: Mapped[datetime]
    silent_seconds: Mapped[float]
    """Since `heard_at`, counting only the time in which the server was seen to be up."""
    counted_at: Mapped[datetime]

    @property
    def cards(self) -> list[InstalledGpu]:
        return [InstalledGpu(**gpu) for gpu in self.card_list]

    def is_quiet(self, now: datetime) -> bool:
        return now - self.heard_at > QUIET

    def hear(self, now: datetime) -> None:
        self.heard_at = self.counted_at = now
        self.silent_seconds = 0


class PoolMachineRow(Base):
    """A worker on a member. It may outlast the member's row, to tell why it failed."""

    __tablename__ = "pool_machines"

    name: Mapped[str] = mapped_column(primary_key=True)
    member: Mapped[str] = mapped_column(index=True)
    cards: Mapped[list[str]] = mapped_column(JSON)
    hourly_usd: Mapped[float]
    variables: Mapped[dict[str, str] | None] = mapped_column(JSON(none_as_null=True))
    """They hold the worker's token, so they are kept only until the member has started it, or never will."""
    failure: Mapped[str | None]
    ending: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime]

    def fail(self, why: str) -> None:
        self.failure = self.failure or why
        self.variables = None
