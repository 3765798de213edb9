"""What the server asks of a provider. tests/providers/contract.py holds every provider to it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Protocol, Self, runtime_checkable

from flash.common.settings import Settings
from flash.core.accounts import OPERATORS
from flash.core.errors import FlashError
from flash.core.machines import Offer

MachineStatus = Literal["starting", "running", "failed", "ending"]
# Where a rented container's sshd listens.
SSH_PORT = 22
# The Unix time at which a machine that has not yet heard from the server reaches its run's cap.
END_BY_VARIABLE = "FLASH_END_BY"


class ProviderError(FlashError):
    """The call failed, and it is unknown whether it took effect."""


class NoCapacityError(ProviderError):
    """That offer is gone. Nothing was created."""


class DeclinedError(ProviderError):
    """A bad key, no credit, a quota or a broken rule. Nothing was created, and asking again will not help."""


class NotConfiguredError(FlashError):
    """The provider lacks a setting; the message names it."""


@dataclass(frozen=True)
class OfferQuery:
    """Which machines to search for."""

    counts: Sequence[int]
    disk_gb: int = 0
    spot: bool = False
    """Whether interruptible machines may be offered too."""
    nodes: int = 1
    """Gangs of up to this many machines may be offered too, each machine with one of `counts`."""
    hosts: tuple[str, ...] = ()
    """The spec's `gpu.hosts`."""
    failed_hosts: frozenset[str] = frozenset()
    """Those that have let the run's gangs down. Gangs are made of others, if there are enough."""


@dataclass(frozen=True)
class LaunchRequest:
    """One machine to start, and the worker to run on it."""

    name: str
    """Unique. At most 63 lower-case letters, digits and hyphens; a gang's, 56, to leave room for a node's number."""
    offer: Offer
    disk_gb: int
    variables: Mapping[str, str] = field(repr=False)
    image: str
    command: Sequence[str]
    """It replaces the image's entry point. A provider without containers uses neither."""
    org: str = OPERATORS
    has_sshd: bool = False
    """The command starts one, so the container's SSH_PORT must be open to the internet."""


class SshAddress(NamedTuple):
    """Where a container's SSH_PORT is reached from outside."""

    host: str
    port: int


@dataclass(frozen=True)
class Machine:
    """A machine as its provider lists it."""

    name: str
    id: str
    state: MachineStatus
    """A failed machine (stopped, outbid, broken, or its worker has exited) exists until it is terminated."""
    hourly_usd: float | None = None
    """What it costs in this state. Where the listing does not say, its offer's price is billed."""
    created_at: datetime | None = None
    detail: str = ""
    ssh_address: SshAddress | None = None
    is_stopped: bool = False
    """It has failed in a way that keeps its disk, so a `Restartable` provider may start it again."""
    failed_node: int | None = None
    """Of a gang: the rank of the node that has failed."""


@dataclass(frozen=True)
class ProviderTimeouts:
    """How patient and how polite the server is with a provider, in seconds. The defaults suit a cloud."""

    min_interval: float = 3
    """Between two launches, two tries at ending a machine, and two listings that seek one or confirm its end."""
    poll_interval: float = 10
    """Between two listings otherwise. Offers are cached for as long."""
    max_search_interval: float = 120
    """The most between two searches of its offers, for a run that waits."""
    settle: float = 180
    """How long listings must leave out a machine that they never showed, to prove that there is none."""
    recheck: float = 10
    """The same for a machine that vanished unasked. A paged listing can skip one."""
    boot: float = 1800
    """Until a worker's first report, which follows an image pull and an installation."""
    heartbeat: float = 300
    """Between a worker's reports."""


@dataclass(frozen=True)
class ProviderCapabilities:
    """What the server must know about a provider's machines."""

    on_server_host: bool = False
    """Users' code runs on the server's own host, which a shared server allows only by FLASH_HOST_PROVIDERS."""
    in_cluster: bool = False
    """Its workers reach private addresses, but not the server's loopback."""
    can_grow: bool = False
    """It may have other machines tomorrow, as any cloud may, so a run that fits none today can wait."""
    has_members: bool = False
    """Users' computers join it, so it lives in the server's database. Their CPUs are a last resort."""
    runs_processes: bool = False
    """Its workers are plain processes, which see their host's folders, and it lists nobody else's."""
    mounts_models: bool = False
    """It mounts the folder FLASH_<NAME>_MODELS, if that is set."""
    has_fixed_disks: bool = False
    """A machine comes with its offer's whole disk, whatever size is requested."""
    exposes_ssh: bool = False
    """It heeds `LaunchRequest.has_sshd` and lists `Machine.ssh_address`, so it needs no FLASH_PUBLIC_URL."""
    is_dialled: bool = False
    """Its machines always reach the server through an SSH forward."""


class Provider(ABC):
    """A source of machines. Subclass it in a file of its own, and add a line to `flash.core.machines.PROVIDERS`."""

    name: str
    capabilities: ClassVar[ProviderCapabilities] = ProviderCapabilities()
    timeouts: ClassVar[ProviderTimeouts] = ProviderTimeouts()
    billing_seconds = 1
    """A machine's time is rounded up to a multiple of this."""
    url = ""
    """Of its API. On loopback it is a stand-in, whose machines are on this computer."""
    models: Path | None = None
    """The folder of models that its machines mount."""

    @classmethod
    def configure(cls, settings: Settings) -> Self:
        """Read its settings, or raise NotConfiguredError. Nothing is called over the network."""
        return cls()

    @abstractmethod
    def offers(self, query: OfferQuery) -> list[Offer]:
        """What can be had now, on which the worker's CUDA version runs."""

    @abstractmethod
    def launch(self, request: LaunchRequest) -> None:
        """Start a worker. It is never tried twice: after a plain ProviderError, only `machines` can tell."""

    @abstractmethod
    def machines(self) -> list[Machine]:
        """All that exist, other owners' too. It raises rather than return a part."""

    @abstractmethod
    def terminate(self, machine: Machine) -> None:
        """End it, if it exists. It is gone once `machines` leaves it out."""


@runtime_checkable
class Restartable(Protocol):
    """A provider whose machines can stop themselves and keep their work, while the server is away."""

    def restart(self, machine: Machine) -> None:
        """Runs a stopped machine's command again. It raises while that cannot be done, as when its GPU is taken."""


@runtime_checkable
class BillingApi(Protocol):
    """A provider that says what it has charged. The ledger is corrected by it."""

    def billed(self, since: datetime, until: datetime) -> dict[str, float]:
        """Dollars by `Machine.id`, for that period at least. It raises rather than return a part."""
