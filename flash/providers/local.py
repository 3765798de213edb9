"""The `local` provider: a machine is a worker process on this computer, with GPUs of its own."""

import math
import threading

from flash.common.settings import Settings
from flash.core.machines import CPU, Device, Offer
from flash.providers.base import LaunchRequest, Machine, NoCapacityError, OfferQuery
from flash.providers.host.gpus import InstalledGpu, cpu_offer, gpu_offers, installed_gpus, pick_gpus
from flash.providers.host.processes import WorkerProcesses


class LocalProvider:
    name = "local"
    billing_seconds = 1

    def __init__(self, settings: Settings) -> None:
        self._workers = WorkerProcesses(settings.data_dir / "machines")
        self._runs = settings.local_runs
        self._runs_were_set = "local_runs" in settings.model_fields_set
        self._cards: list[InstalledGpu] = []
        self._handing_out = threading.Lock()

    def offers(self, wanted: OfferQuery) -> list[Offer]:
        cards, held = self._look()
        on_cards = gpu_offers(self.name, cards, _in_use(held), wanted.counts, self._runs_a_card(held))
        return [*on_cards, cpu_offer(self.name, self._cpu_is_free(held))]

    def launch(self, order: LaunchRequest) -> None:
        with self._handing_out:
            cards, held = self._look()
            if order.offer.gpu != CPU:
                chosen = pick_gpus(order.offer, cards, _in_use(held), self._runs_a_card(held))
            elif self._cpu_is_free(held):
                chosen = []
            else:
                raise NoCapacityError(f"this machine already has its {self._runs} runs (FLASH_LOCAL_RUNS)")
            self._workers.start(order.name, order.variables, [card.uuid for card in chosen])

    def machines(self) -> list[Machine]:
        return self._workers.machines()

    def terminate(self, machine: Machine) -> None:
        self._workers.end(machine.name)

    def _look(self) -> tuple[list[InstalledGpu], list[list[str]]]:
        """The GPUs, and the UUIDs of those that each run holds."""
        self._cards = self._cards or installed_gpus()  # Asking the driver can take seconds.
        first = [card.uuid for card in self._cards[:1]]  # What a worker took before GPUs were handed out.
        return self._cards, [first if uuids is None else uuids for uuids in self._workers.holdings()]

    def _cpu_is_free(self, held: list[list[str]]) -> bool:
        return held.count([]) < self._runs

    def _runs_a_card(self, held: list[list[str]]) -> int:
        """One, unless FLASH_LOCAL_RUNS asks for more runs than there are GPUs, or has been reached."""
        if self._runs_were_set and sum(map(bool, held)) >= self._runs:
            return 0
        return math.ceil(self._runs / max(len(self._cards), 1))


def configure(settings: Settings) -> LocalProvider:
    return LocalProvider(settings)


def detect_device() -> Device:
    """Asks the driver, not torch: a machine with a GPU and the wrong torch should fail, not crawl on its CPU."""
    return "cuda" if installed_gpus() else "cpu"


def _in_use(held: list[list[str]]) -> list[str]:
    return [uuid for uuids in held for uuid in uuids]
