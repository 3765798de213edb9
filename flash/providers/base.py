"""What the plane asks of a provider."""

from collections.abc import Mapping
from typing import Protocol


class Provider(Protocol):
    name: str
    hourly_usd: float
    capacity: int
    """How many machines it can run at once."""

    def launch(self, machine: str, variables: Mapping[str, str]) -> None:
        """Start a worker with these environment variables, on a machine of this unique name."""

    def running(self) -> set[str]:
        """The names of the machines that exist now."""

    def terminate(self, machine: str) -> None:
        """End the machine, if it exists."""
