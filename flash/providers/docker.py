"""The `docker` provider: a machine is a container on the server's own host, with GPUs of its own."""

import threading
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic_settings import BaseSettings, SettingsConfigDict

from flash.common.settings import Settings
from flash.core.accounts import OPERATORS
from flash.core.machines import CPU, Offer
from flash.plan.gpus import DRIVER_VERSION
from flash.providers.base import LaunchRequest, Machine, NoCapacityError, NotConfiguredError, OfferQuery, ProviderError
from flash.providers.docker_engine import Engine
from flash.providers.host.gpus import InstalledGpu, cpu_offer, gpu_offers, pick_gpus, read_gpus

NAME_LABEL, CARDS_LABEL = "flash.machine", "flash.cards"
# A ceiling, not a reservation. Docker's 64 MiB is too little for NCCL.
SHARED_MEMORY_BYTES = 16 * 2**30
_STATES: dict[str, Any] = {"running": "running", "removing": "ending"}


class DockerSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FLASH_DOCKER_", env_ignore_empty=True)

    socket: str | None = None
    models: Path | None = None


@dataclass
class _Waiting:
    """A machine whose image is still being pulled, so that Docker does not know of it yet."""

    machine: Machine
    uuids: list[str]


class DockerProvider:
    name = "docker"
    billing_seconds = 1

    def __init__(self, engine: Engine, models: Path | None, cpu_runs: int) -> None:
        self.models = models
        self._engine, self._cpu_runs = engine, cpu_runs
        self._cards: list[InstalledGpu] = []
        self._waiting: dict[str, _Waiting] = {}
        self._lock = threading.RLock()

    def offers(self, wanted: OfferQuery) -> list[Offer]:
        cards, in_use, cpu_is_free = self._look()
        return [*gpu_offers(self.name, cards, in_use, wanted.counts), cpu_offer(self.name, cpu_is_free)]

    def launch(self, order: LaunchRequest) -> None:
        with self._lock:
            cards, in_use, cpu_is_free = self._look()
            if order.offer.gpu == CPU and not cpu_is_free:
                raise NoCapacityError(f"Docker already has its {self._cpu_runs} runs on the CPU (FLASH_LOCAL_RUNS)")
            uuids = [] if order.offer.gpu == CPU else [card.uuid for card in pick_gpus(order.offer, cards, in_use)]
            if self._engine.has_image(order.image):
                self._engine.run(order.name, self._container(order, uuids))
            else:
                machine = Machine(order.name, order.name, "starting", detail=f"pulling {order.image}")
                self._waiting[order.name] = _Waiting(machine, uuids)
                threading.Thread(target=self._pull_and_run, args=[order, uuids], daemon=True).start()

    def machines(self) -> list[Machine]:
        with self._lock:
            made = {machine.name: machine for machine in map(_machine, self._engine.containers(NAME_LABEL))}
            return list(({name: one.machine for name, one in self._waiting.items()} | made).values())

    def terminate(self, machine: Machine) -> None:
        with self._lock:
            self._waiting.pop(machine.name, None)
            self._engine.remove(machine.name)

    def _pull_and_run(self, order: LaunchRequest, uuids: list[str]) -> None:
        try:
            self._engine.pull(order.image)
            with self._lock:
                if order.name in self._waiting:
                    self._engine.run(order.name, self._container(order, uuids))
                    del self._waiting[order.name]
        except Exception as error:
            if waiting := self._waiting.get(order.name):
                waiting.machine = replace(waiting.machine, state="failed", detail=str(error))

    def _look(self) -> tuple[list[InstalledGpu], list[str], bool]:
        """The GPUs, the UUIDs of those in use, and whether another run may have the CPU."""
        self._cards = self._cards or _usable_cards()  # Asking the driver can take seconds.
        with self._lock:
            running = [one for one in self._engine.containers(NAME_LABEL) if one["State"] not in ("exited", "dead")]
            held = [one["Labels"].get(CARDS_LABEL, "").split() for one in running]
            held += [one.uuids for one in self._waiting.values()]
        return self._cards, [uuid for uuids in held for uuid in uuids], held.count([]) < self._cpu_runs

    def _container(self, order: LaunchRequest, uuids: list[str]) -> dict[str, Any]:
        # Models are kept from run to run. They may be private, and a run's code can change them.
        volume = "flash-cache" if order.org == OPERATORS else f"flash-cache-{order.org}"
        mounts = [{"Type": "volume", "Source": volume, "Target": "/root/.cache", "ReadOnly": False}]
        if self.models:
            mounts.append({"Type": "bind", "Source": str(self.models), "Target": str(self.models), "ReadOnly": True})
        # vLLM's image asks for every GPU, which an engine with NVIDIA's runtime as its default would grant.
        variables = {**order.variables, "NVIDIA_VISIBLE_DEVICES": ",".join(uuids) or "void"}
        return {
            "Image": order.image,
            "Entrypoint": list(order.command),
            "Env": [f"{name}={value}" for name, value in variables.items()],
            "Labels": {NAME_LABEL: order.name, CARDS_LABEL: " ".join(uuids)},
            "HostConfig": {
                "Init": True,
                "NetworkMode": "host",  # The server may listen on loopback alone.
                "ShmSize": SHARED_MEMORY_BYTES,
                "Mounts": mounts,
                "DeviceRequests": [{"DeviceIDs": uuids, "Capabilities": [["gpu"]]}] if uuids else [],
            },
        }


def configure(settings: Settings) -> DockerProvider:
    own = DockerSettings()
    if not own.socket:
        raise NotConfiguredError("FLASH_DOCKER_SOCKET is not set; it is usually /var/run/docker.sock")
    if not (socket := own.socket.removeprefix("unix://")).startswith("/"):
        raise NotConfiguredError("FLASH_DOCKER_SOCKET must be the absolute path of a Unix socket on this host")
    if own.models and not own.models.is_absolute():
        raise NotConfiguredError(f"FLASH_DOCKER_MODELS={own.models} must be an absolute path")
    return DockerProvider(Engine(socket), own.models, settings.local_runs)


def _usable_cards() -> list[InstalledGpu]:
    """A broken or old driver is an error, so that no run crawls on the CPU beside a GPU."""
    cards = read_gpus()
    if cards and (major := cards[0].driver.partition(".")[0]).isdecimal() and int(major) < DRIVER_VERSION:
        raise ProviderError(
            f"this host's NVIDIA driver is {cards[0].driver}, and workers need {DRIVER_VERSION} or later"
        )
    return cards


def _machine(container: dict[str, Any]) -> Machine:
    name, state = container["Labels"][NAME_LABEL], _STATES.get(container["State"], "failed")
    created_at = datetime.fromtimestamp(container["Created"], UTC)
    return Machine(name, name, state, created_at=created_at, detail=container["Status"] if state == "failed" else "")
