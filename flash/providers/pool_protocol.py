"""What a member of the pool and the server say to each other."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from flash.core.gang import PrivateAddress
from flash.providers.host.gpus import InstalledGpu

MEMBER_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"


class JoinRequest(BaseModel):
    """A computer asks to join the pool."""

    name: str = Field(pattern=f"^{MEMBER_NAME}$")
    identity: str = Field(min_length=1, max_length=64)
    """The same after a restart, which tells a member that returns from another that wants its name."""
    version: str
    cards: list[InstalledGpu] = Field(max_length=128)
    memory_gib: float = Field(ge=0, allow_inf_nan=False)
    """The computer's own."""
    cpu_runs: int = Field(default=1, ge=1, le=10**6)
    """How many runs it takes at once, if it has no GPUs."""
    hourly_usd: float = Field(default=0, ge=0, le=10**6)
    """For each GPU in use, or for each run if it has none."""
    gang_address: PrivateAddress | None = None
    """Where the other members of a gang reach it. Without one, it joins none."""


class JoinResponse(BaseModel):
    """What the new member polls with."""

    token: str = Field(repr=False)
    key: str | None = Field(default=None, repr=False)
    """A member key, for one that joined with an operator's."""


class WorkerStatus(BaseModel):
    """One of a member's workers."""

    name: str
    failure: str | None = None
    """None while it runs."""


class PollRequest(BaseModel):
    """A member's heartbeat, with the state of its workers."""

    number: int = Field(ge=0, lt=2**31)
    """It rises, so that a poll that was held up on its way cannot undo a later one."""
    workers: list[WorkerStatus]


class StartOrder(BaseModel):
    """A worker that a member is to start, on the GPUs with these UUIDs."""

    name: str
    cards: list[str]
    variables: dict[str, str] = Field(repr=False)


class PollResponse(BaseModel):
    """The workers that a member is to end and to start."""

    version: str
    end: list[str] = []
    start: list[StartOrder] = []


class PoolMember(BaseModel):
    """A member, as operators see it."""

    name: str
    state: Literal["idle", "busy", "silent", "outdated"]
    cards: list[InstalledGpu]
    free_cards: int
    machines: list[str]
    hourly_usd: float
    version: str
    key_id: str | None = None
    gang_address: str | None = None
    joined_at: datetime
    heard_at: datetime
