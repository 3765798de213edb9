"""What a run would cost, and how that was reckoned."""

from typing import Any, Literal

from pydantic import BaseModel

from flash.core.machines import Device
from flash.core.profile import Profile
from flash.core.wording import dollars, duration


class QuoteRequest(BaseModel):
    """The body of `POST /quotes`."""

    spec: dict[str, Any]
    kind: Literal["training", "evaluation", "prediction", "sweep"] = "training"
    profile: Profile | None = None
    device: Device | None = None


class Choice(BaseModel):
    """A machine for the run. What cannot be known of a CPU or of an unlisted GPU is None."""

    provider: str
    gpu: str
    count: int
    """In all, over its `nodes`."""
    nodes: int = 1
    sharded: bool
    hourly_usd: float
    memory_gib: float | None
    step_seconds: float | None
    seconds: float | None
    total_usd: float | None
    outlasts_time_cap: bool


class Part(BaseModel):
    """The time and price of one part of a run."""

    seconds: float
    usd: float


class Caps(BaseModel):
    """The most that a run may use. None is no cap."""

    max_cost_usd: float | None = None
    max_wall_seconds: float | None = None
    cost_is_default: bool = True
    time_is_default: bool = True

    def describe(self) -> str:
        """Empty where there is no cap."""
        parts = []
        if self.max_cost_usd:
            parts.append(dollars(self.max_cost_usd) + (" (default)" if self.cost_is_default else ""))
        if self.max_wall_seconds:
            time = f"{duration(self.max_wall_seconds)} of machine time"
            parts.append(time + (" (default)" if self.time_is_default else ""))
        return " and ".join(parts)


class Quote(Choice):
    """The best machine for a run, with its price taken apart."""

    steps: int
    disk_gb: int
    caps: Caps
    """On this machine. The defaults follow the one that is rented."""
    parts: dict[str, Part]
    """Set-up, training, evaluation, teacher, judge and network, and their APIs' fees. They make the total."""
    plan: dict[str, int | bool] | None
    estimated: bool
    """Whether rows or tokens had to be estimated."""
    assumptions: list[str]
    warnings: list[str]
    alternatives: list[Choice]


class CatalogModel(BaseModel):
    """A model of the catalog, and what it needs."""

    id: str
    parameters: int
    weights_gib: float
    disk_gb: int
    memory_gib: dict[str, float]
    """The least on one GPU for each algorithm, with the spec's defaults and a teacher of the same size."""
