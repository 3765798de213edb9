"""The `local` provider: a machine is a worker process on this computer, with GPUs of its own."""

import math
import threading
from itertools import chain
from typing import Self

from flash.common.settings import Settings
from flash.core.machines import CPU, Device, Offer
from flash.providers.base import (
    LaunchRequest,
    Machine,
    NoCapacityError,
    OfferQuery,
    Provider,
    ProviderCapabilities,
    ProviderTimeouts,
)
from flash.providers.host.gpus import InstalledGpu, cpu_offer, gpu_offers, installed_gpus, pick_gpus
from flash.providers.host.processes import WorkerProcesses


class LocalProvider(Provider):
    """Runs each worker as a child process of the server."""

    name = "local"
    capabilities = ProviderCapabilities(on_server_host=True, runs_processes=True)
    timeouts = ProviderTimeouts(
        min_interval=0, poll_interval=0, max_search_interval=0, settle=0, recheck=0, boot=120, heartbeat=120
    )

    def __init__(self, settings: Settings) -> None:
        self._workers = WorkerProcesses(settings.data_dir / "machines")
        self._runs = settings.local_runs
        self._runs_were_set = "local_runs" in settings.model_fields_set
        self._gpus: list[InstalledGpu] = []
        self._launching = threading.Lock()

    @classmethod
    def configure(cls, settings: Settings) -> Self:
        return cls(settings)

    def offers(self, query: OfferQuery) -> list[Offer]:
        gpus, held = self._look()
        on_gpus = gpu_offers(self.name, gpus, chain(*held), query.counts, self._runs_per_gpu(held))
        return [*on_gpus, cpu_offer(self.name, self._cpu_is_free(held))]

    def launch(self, request: LaunchRequest) -> None:
        with self._launching:
            gpus, held = self._look()
            if request.offer.gpu != CPU:
                chosen = pick_gpus(request.offer, gpus, chain(*held), self._runs_per_gpu(held))
            elif self._cpu_is_free(held):
                chosen = []
            else:
                raise NoCapacityError(f"this machine already has its {self._runs} runs (FLASH_LOCAL_RUNS)")
            self._workers.start(request.name, request.variables, [gpu.uuid for gpu in chosen])

    def machines(self) -> list[Machine]:
        return self._workers.machines()

    def terminate(self, machine: Machine) -> None:
        self._workers.end(machine.name)

    def _look(self) -> tuple[list[InstalledGpu], list[list[str]]]:
        """The GPUs, and the UUIDs of those that each run holds."""
        self._gpus = self._gpus or installed_gpus()  # Asking the driver can take seconds.
        return self._gpus, self._workers.gpus_in_use()

    def _cpu_is_free(self, held: list[list[str]]) -> bool:
        return held.count([]) < self._runs

    def _runs_per_gpu(self, held: list[list[str]]) -> int:
        """One, unless FLASH_LOCAL_RUNS asks for more runs than there are GPUs, or has been reached."""
        if self._runs_were_set and sum(map(bool, held)) >= self._runs:
            return 0
        return math.ceil(self._runs / max(len(self._gpus), 1))


def detect_device() -> Device:
    """Asks the driver, not torch: a machine with a GPU and the wrong torch should fail, not crawl on its CPU."""
    return "cuda" if installed_gpus() else "cpu"
