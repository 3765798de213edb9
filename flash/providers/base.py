"""What the server asks of a provider. tests/providers/contract.py holds every provider to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, Protocol

from flash.core.accounts import OPERATORS
from flash.core.errors import FlashError
from flash.core.machines import Offer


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
    counts: Sequence[int]
    disk_gb: int = 0
    spot: bool = False
    """Whether interruptible machines may be offered too."""


@dataclass(frozen=True)
class LaunchRequest:
    name: str
    """Unique. At most 63 lower-case letters, digits and hyphens."""
    offer: Offer
    disk_gb: int
    variables: Mapping[str, str] = field(repr=False)
    image: str
    command: Sequence[str]
    """It replaces the image's entry point. `local` and `pool` use neither."""
    org: str = OPERATORS


@dataclass(frozen=True)
class Machine:
    name: str
    id: str
    state: Literal["starting", "running", "failed", "ending"]
    """A failed machine (stopped, outbid, broken, or its worker has exited) exists until it is terminated."""
    hourly_usd: float | None = 0.0
    """What it costs in this state. None where the listing does not say."""
    created_at: datetime | None = None
    detail: str = ""


class Provider(Protocol):
    name: str
    billing_seconds: int
    """A machine's time is rounded up to a multiple of this."""

    def offers(self, wanted: OfferQuery) -> list[Offer]:
        """What can be had now, on which the worker's CUDA version runs."""

    def launch(self, order: LaunchRequest) -> None:
        """Start a worker. It is never tried twice: after a plain ProviderError, only `machines` can tell."""

    def machines(self) -> list[Machine]:
        """All that exist, other owners' too. It raises rather than return a part."""

    def terminate(self, machine: Machine) -> None:
        """End it, if it exists. It is gone once `machines` leaves it out."""
