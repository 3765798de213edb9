"""The registry of providers, a machine that can be had, and a run's placement on one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict


class ProviderEntry(NamedTuple):
    """Where a provider's class is, and the little that specs, quotes and clients know of it without importing that."""

    path: str
    is_cloud: bool = False
    """Its machines are rented across the internet: they boot, can be preempted, and can wait in the warm pool."""
    is_opt_in: bool = False
    """It is used only where a spec or an operator names it."""
    is_local: bool = False
    """Its workers are the server's child processes, with its variables and its files."""
    has_gangs: bool = False
    """It can run one job on several machines."""
    ends_itself: bool = False
    """Its machines get a key with which to end or stop themselves while the server is away."""


PROVIDERS = {
    "local": ProviderEntry("flash.providers.local:LocalProvider", is_local=True),
    "docker": ProviderEntry("flash.providers.docker:DockerProvider"),
    "kubernetes": ProviderEntry("flash.providers.kubernetes.provider:KubernetesProvider", has_gangs=True),
    "pool": ProviderEntry("flash.server.pool.provider:PoolProvider", has_gangs=True),
    "ssh": ProviderEntry("flash.providers.ssh.provider:SshProvider", is_opt_in=True, has_gangs=True),
    "runpod": ProviderEntry("flash.providers.runpod:RunPod", is_cloud=True, ends_itself=True),
    "lambda": ProviderEntry("flash.providers.lambda_cloud:Lambda", is_cloud=True),
    # A Vast host's owner can read what is on the machine.
    "vast": ProviderEntry("flash.providers.vast:Vast", is_cloud=True, is_opt_in=True, ends_itself=True),
}
CLOUDS = tuple(name for name, entry in PROVIDERS.items() if entry.is_cloud)
USUAL_CLOUDS = tuple(name for name in CLOUDS if not PROVIDERS[name].is_opt_in)
LOCAL_PROVIDERS = frozenset(name for name, entry in PROVIDERS.items() if entry.is_local)
if TYPE_CHECKING:
    ProviderName = str
else:
    ProviderName = Literal[*PROVIDERS]

Device = Literal["cpu", "cuda"]
COUNTS = (1, 2, 4, 8)
MOST_NODES = 16
CPU = "cpu"
"""An Offer's `gpu` where the machine has no GPU."""


def only_local(providers: Sequence[str]) -> bool:
    """Whether a run with these providers is sure to stay on the server's own machine."""
    return bool(providers) and LOCAL_PROVIDERS.issuperset(providers)


class HostNetwork(BaseModel):
    """A host's own link to the internet, where its provider lists one."""

    model_config = ConfigDict(frozen=True)

    download_rate: float
    """In bytes a second."""
    download_usd_per_gb: float = 0.0
    upload_usd_per_gb: float = 0.0


class Offer(BaseModel):
    """A machine that a provider could launch, or a gang of alike ones, which is launched, billed and ended as one."""

    model_config = ConfigDict(frozen=True)

    provider: str
    gpu: str
    """A class of `flash gpus`; for an own GPU of no listed class, the driver's name for it; or CPU."""
    count: int
    """In all, over its `nodes`."""
    nodes: int = 1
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
    """The physical machine, where that is known, so that a broken one can be avoided. A gang's have commas between."""
    network: HostNetwork | None = None

    @property
    def per_node(self) -> int:
        return self.count // self.nodes

    @property
    def hosts(self) -> list[str]:
        return self.host.split(",")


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
