"""A machine that can be had, and a run's place on one."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

Device = Literal["cpu", "cuda"]
ProviderName = Literal["local", "docker", "kubernetes", "pool", "runpod", "lambda", "vast"]
PROVIDERS: tuple[ProviderName, ...] = get_args(ProviderName)
CLOUDS: tuple[ProviderName, ...] = ("runpod", "lambda", "vast")
# A Vast host's owner can read what is on the machine, so Vast is used only where a spec or an operator names it.
OPT_IN_CLOUDS: tuple[ProviderName, ...] = ("vast",)
USUAL_CLOUDS = tuple(cloud for cloud in CLOUDS if cloud not in OPT_IN_CLOUDS)
COUNTS = (1, 2, 4, 8)
CPU = "cpu"
"""An Offer's `gpu` where the machine has no GPU."""


class Offer(BaseModel):
    model_config = ConfigDict(frozen=True)

    provider: str
    gpu: str
    """A class of `flash gpus`; for an own GPU of no listed class, the driver's name for it; or CPU."""
    count: int
    memory_gib: float
    """Of each GPU, as the driver reports it."""
    hourly_usd: float = 0.0
    """For the whole machine."""
    disk_gb: float | None = None
    """The most that it can have. None where there is no known limit."""
    spot: bool = False
    available: bool = True
    """False for an own machine that is busy: a run can wait for it."""
    key: str = ""
    """What the provider needs to launch this very offer."""
    host: str = ""
    """The physical machine, where that is known, so that a broken one can be avoided."""


class Placement(BaseModel):
    """A run on an offer. The estimates are None where the model's shape or the machine's speed is unknown."""

    model_config = ConfigDict(frozen=True)

    offer: Offer
    sharded: bool = False
    """Whether the weights are split over the GPUs. Otherwise each GPU has a copy."""
    shrink: int = 0
    """How far the plan is cut back, after attempts that ran out of memory."""
    disk_gb: int = 0
    memory_gib: float | None = None
    """Needed on each GPU."""
    step_seconds: float | None = None
    seconds: float | None = None
    total_usd: float | None = None
