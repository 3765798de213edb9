"""How a worker ends the machine that was rented for it, with the key that the cloud gave that one machine."""

import time
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field

import httpx

from flash.providers.base import DeclinedError, Machine, ProviderError
from flash.providers.cloud_api import CLOUD_VARIABLE, URL_VARIABLE
from flash.providers.runpod import RunPod
from flash.providers.vast import Vast

# Where each cloud puts the machine's id and key. Lambda has only the account's key, which no machine is given.
_VARIABLES = {"runpod": ("RUNPOD_POD_ID", "RUNPOD_API_KEY"), "vast": ("CONTAINER_ID", "CONTAINER_API_KEY")}
_CLIENTS: dict[str, type[RunPod | Vast]] = {"runpod": RunPod, "vast": Vast}
TRIES, PAUSE_SECONDS = 10, 30


@dataclass(frozen=True)
class Rental:
    cloud: str
    url: str = ""
    machine_id: str = ""
    key: str = field(default="", repr=False)

    @property
    def can_end(self) -> bool:
        return bool(self.url and self.machine_id and self.key)

    def end(
        self,
        transport: httpx.BaseTransport | None = None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        cloud = _CLIENTS[self.cloud](self.key, self.url, transport, clock, sleep)
        for left in reversed(range(TRIES)):
            try:
                return _end(cloud, Machine("", self.machine_id, "running"))
            except ProviderError as error:
                if isinstance(error, DeclinedError) or not left:
                    raise
            sleep(PAUSE_SECONDS)


def take_rental(variables: MutableMapping[str, str]) -> Rental | None:
    """Takes the clouds' keys out of `variables`, so that no child process inherits them.

    None unless Flash rented this machine. A user's own pod has the same id and key, and must never be ended.
    """
    own = {name: (variables.get(id_, ""), variables.pop(key, "")) for name, (id_, key) in _VARIABLES.items()}
    cloud, url = variables.pop(CLOUD_VARIABLE, ""), variables.pop(URL_VARIABLE, "")
    return Rental(cloud, url, *own.get(cloud, ())) if cloud else None


def _end(cloud: RunPod | Vast, machine: Machine) -> None:
    try:
        cloud.terminate(machine)
    except DeclinedError:
        if not isinstance(cloud, RunPod):
            raise
        cloud.stop(machine)
