"""How a worker ends the machine that was rented for it, with the key that the cloud gave that one machine."""

import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from flash.core.machines import CLOUDS
from flash.providers.base import DeclinedError, Machine, ProviderError
from flash.providers.cloud_api import CLOUD_VARIABLE, KEPT_VARIABLE, URL_VARIABLE, CloudApi, MachineKey
from flash.providers.registry import provider_class

TRIES = 10
PAUSE_SECONDS = 30


@dataclass(frozen=True)
class Rental:
    """The machine that this worker runs on, which Flash has rented."""

    cloud: str
    url: str = ""
    machine_id: str = ""
    key: str = field(default="", repr=False)
    kept_folder: str = ""

    @property
    def can_end(self) -> bool:
        return bool(self.url and self.machine_id and self.key)

    def end(
        self,
        transport: httpx.BaseTransport | None = None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
        keep_disk: bool = False,
    ) -> None:
        """With `keep_disk` it only stops, unless its key may not: then the cap comes first."""
        cloud = _cloud_apis()[self.cloud](self.key, self.url, transport, clock, sleep)
        may_pass = retry_if_exception(lambda one: isinstance(one, ProviderError) and not isinstance(one, DeclinedError))
        retrying = Retrying(sleep, stop_after_attempt(TRIES), wait_fixed(PAUSE_SECONDS), retry=may_pass, reraise=True)
        machine = Machine("", self.machine_id, "running")
        if keep_disk:
            with suppress(DeclinedError):
                return retrying(cloud.stop_self, machine)
        retrying(cloud.terminate_self, machine)


def take_rental(variables: MutableMapping[str, str]) -> Rental | None:
    """Takes the clouds' keys out of `variables`, so that no child process inherits them.

    None unless Flash rented this machine. A user's own pod has the same id and key, and must never be ended.
    """
    cloud = variables.pop(CLOUD_VARIABLE, "")
    rental = Rental(cloud, variables.pop(URL_VARIABLE, ""))
    kept_folder = variables.pop(KEPT_VARIABLE, "")
    for name, names in machine_keys().items():
        key = variables.pop(names.key_variable, "")
        if name == cloud:
            rental = Rental(cloud, rental.url, variables.get(names.id_variable, ""), key, kept_folder)
    return rental if cloud else None


def machine_keys() -> dict[str, MachineKey]:
    """By cloud, for those whose machines can end themselves."""
    return {name: api.machine_key for name, api in _cloud_apis().items() if api.machine_key}


def _cloud_apis() -> dict[str, type[CloudApi]]:
    return {api.name: api for api in map(provider_class, CLOUDS) if issubclass(api, CloudApi)}
