"""The `ssh` provider: a machine is a worker process on a host that the user can log in to."""

import base64
import io
import logging
import shlex
import subprocess
import time
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import asyncssh
from pydantic import BaseModel

from flash.common.settings import Settings
from flash.core.gang import require_private
from flash.core.machines import CPU, Offer
from flash.plan.gpus import CUDA_VERSION, DRIVER_VERSION
from flash.providers import gangs
from flash.providers.base import (
    DeclinedError,
    LaunchRequest,
    Machine,
    NoCapacityError,
    NotConfiguredError,
    OfferQuery,
    Provider,
    ProviderCapabilities,
    ProviderError,
    ProviderTimeouts,
)
from flash.providers.boot import VLLM_VERSION
from flash.providers.host.gpus import SMI_QUERIES, InstalledGpu, gpu_offers, gpus_in, is_old_driver, pick_gpus
from flash.providers.ssh.event_loop import submit
from flash.providers.ssh.hosts import CALL_SECONDS, HostTarget, HostUnreachableError, SshHost

# The suffix of the record of a machine that was given up while its host could not be reached.
_ABANDONED = ".abandoned"

logger = logging.getLogger(__name__)


class _Worker(BaseModel):
    name: str
    is_running: bool
    gpus: list[str]
    last_words: str

    def as_machine(self) -> Machine:
        if self.is_running:
            return Machine(self.name, self.name, "running")
        return Machine(self.name, self.name, "failed", detail=self.last_words or "its worker has exited")


class _Description(BaseModel):
    nvidia_smi: list[tuple[int, str, str]]
    visible_gpus: str | None
    memory_gib: float
    python: str | None
    gang_address: str | None
    machines: list[_Worker]

    @property
    def gpus(self) -> list[InstalledGpu]:
        answers = {
            query: subprocess.CompletedProcess(query, *answer)
            for query, answer in zip(SMI_QUERIES, self.nvidia_smi, strict=False)
        }
        return gpus_in(answers.get, self.visible_gpus, self.memory_gib)

    @property
    def held(self) -> list[str]:
        return [uuid for worker in self.machines if worker.is_running for uuid in worker.gpus]


class SshProvider(Provider):
    """Hosts come with each spec, so it records where it has launched: a folder for a host, a file for a machine."""

    name = "ssh"
    capabilities = ProviderCapabilities(is_dialled=True)
    # The first run on a host installs several GB of libraries.
    timeouts = ProviderTimeouts(min_interval=1, max_search_interval=30, settle=30, recheck=0, boot=3600)

    def __init__(self, records: Path, config: Path | None) -> None:
        self.only_declared_hosts = False
        """Whether a spec may name only what a `Host` line of the config spells out."""
        self._records = records
        self._config = config
        self._connections: dict[str, asyncssh.SSHClientConnection] = {}

    @classmethod
    def configure(cls, settings: Settings) -> Self:
        if settings.database_url:
            raise NotConfiguredError("it needs a server of one replica, and FLASH_DATABASE_URL is set; use `pool`")
        if settings.ssh_config and not settings.ssh_config.is_file():
            raise NotConfiguredError(f"FLASH_SSH_CONFIG: there is no file {settings.ssh_config}")
        return cls(settings.data_dir / "ssh", settings.ssh_config)

    def offers(self, query: OfferQuery) -> list[Offer]:
        """A host that fails is left out, unless all do."""
        if self.only_declared_hosts and (others := sorted(set(query.hosts) - self._declared_hosts())):
            raise DeclinedError(f"gpu.hosts: this server's SSH config has no Host {', '.join(others)}")
        offers = []
        faults = []
        able: dict[str, str] = {}
        for host, answer in self._ask_each(query.hosts, "describe", queries=SMI_QUERIES).items():
            try:
                offers += self._offers_of(host, answer, query)
                able |= _gang_addresses({host: _Description(**answer)})
                (self._records / host).mkdir(parents=True, exist_ok=True)
            except ProviderError as error:
                logger.info("ssh: %s", error)
                faults.append(error)
        if faults and not offers:
            is_final = all(isinstance(fault, DeclinedError) for fault in faults)
            raise (DeclinedError if is_final else ProviderError)("; ".join(map(str, faults)))
        return offers + gangs.gang_offers([offer for offer in offers if offer.host in able], query)

    def launch(self, request: LaunchRequest) -> None:
        answers = self._ask_each(request.offer.hosts, "describe", queries=SMI_QUERIES)
        query = OfferQuery([request.offer.per_node])
        try:
            current = [offer for host, answer in answers.items() for offer in self._offers_of(host, answer, query)]
        except ProviderError as error:
            raise NoCapacityError(str(error)) from None
        found = {host: _Description(**answer) for host, answer in answers.items()}
        nodes = gangs.split(request, current, _gang_addresses(found)) if request.offer.nodes > 1 else [request]
        try:
            for node in nodes:
                self._start(node, found[node.offer.host])
        except (NoCapacityError, DeclinedError):  # These say that nothing was created, so no earlier node may stay.
            self.terminate(Machine(request.name, request.name, "starting"))
            raise

    def _start(self, request: LaunchRequest, found: _Description) -> None:
        offer = request.offer
        gpus = [] if offer.gpu == CPU else pick_gpus(offer, found.gpus, found.held)
        record = self._records / offer.host / request.name
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
        launching = self._call(
            offer.host,
            "launch",
            name=request.name,
            variables=dict(request.variables),
            gpus=[gpu.uuid for gpu in gpus],
            requirements=[f"vllm=={VLLM_VERSION}"] if gpus else [],
            pip=_pip(),
        )
        if not submit(launching).result():
            record.unlink()
            raise NoCapacityError(f"another run has just taken {offer.host}")

    def machines(self) -> list[Machine]:
        """Those of a host that does not answer are taken to run. If no host does, this computer may be offline."""
        records = sorted(self._records.glob("*/*"))
        answers = self._ask_each({record.parent.name for record in records}, "machines")
        listed = []
        for record in records:
            answer = answers[record.parent.name]
            if record.suffix == _ABANDONED:
                continue
            if isinstance(answer, ProviderError):
                listed.append(Machine(record.name, record.name, "running"))
            elif found := [_Worker(**one).as_machine() for one in answer if one["name"] == record.name]:
                listed += found
            elif time.time() - record.stat().st_mtime > 2 * CALL_SECONDS:  # Its launch never arrived.
                record.unlink()
        if listed and _all_failed(answers):
            others = {folder.name for folder in self._records.glob("*/")} - answers.keys()
            if _all_failed(self._ask_each(others, "machines")):
                raise ProviderError("; ".join(map(str, answers.values())))
        return gangs.fold(listed)

    def terminate(self, machine: Machine) -> None:
        """A host that is down must not keep the run from others, so the machine is ended when it next answers."""
        for record in self._records_of(machine.name):
            try:
                submit(self._call(record.parent.name, "end", name=record.name)).result()
                record.unlink()
            except (HostUnreachableError, DeclinedError):
                record.rename(record.with_suffix(_ABANDONED))

    def targets_of(self, name: str) -> dict[str, HostTarget]:
        """Where that machine's forwards go. A gang's name stands for node 0, since that is the one that reports."""
        targets = {}
        for record in self._records_of(name):
            target = HostTarget(SshHost(record.parent.name, self._config), record.name)
            targets[record.name if gangs.is_follower(record.name) else name] = target
        return targets

    def _records_of(self, name: str) -> list[Path]:
        """One for each of its nodes."""
        return [record for record in self._records.glob(f"*/{name}*") if gangs.machine_name(record.name) == name]

    def _offers_of(self, host: str, answer: Any, query: OfferQuery) -> list[Offer]:
        if isinstance(answer, ProviderError):
            raise answer
        found = _Description(**answer)
        if not found.python:
            raise DeclinedError(f"{host} has no Python 3.11 or later")
        try:
            gpus = found.gpus
        except ProviderError as error:
            raise DeclinedError(f"{host}: {error}") from None
        if gpus and is_old_driver(gpus[0].driver):
            needs = f"the worker's CUDA {CUDA_VERSION} needs {DRIVER_VERSION} or later"
            raise DeclinedError(f"{host} has NVIDIA driver {gpus[0].driver}, and {needs}")
        is_free = not any(worker.is_running for worker in found.machines)
        cpu = Offer(provider=self.name, gpu=CPU, count=1, memory_gib=found.memory_gib, available=is_free, key=CPU)
        offers = gpu_offers(self.name, gpus, found.held, query.counts) if gpus else [cpu]
        return [offer.model_copy(update={"host": host}) for offer in offers]

    def _ask_each(self, hosts: Iterable[str], action: str, **arguments: object) -> dict[str, Any]:
        """Each host's answer, or its ProviderError. All are asked at once."""
        calls = {host: submit(self._call(host, action, **arguments)) for host in dict.fromkeys(hosts)}
        return {
            host: call.exception() if isinstance(call.exception(), ProviderError) else call.result()
            for host, call in calls.items()
        }

    async def _call(self, name: str, action: str, /, **arguments: object) -> Any:
        host = SshHost(name, self._config)
        connection = self._connections.get(name)
        if connection is None or connection.is_closed():
            connection = self._connections[name] = await host.connect()
        for record in (self._records / name).glob(f"*{_ABANDONED}"):
            await host.call(connection, "end", name=record.stem)
            record.unlink(missing_ok=True)
        return await host.call(connection, action, **arguments)

    def _declared_hosts(self) -> set[str]:
        lines = self._config.read_text().replace("=", " ").splitlines() if self._config else []
        named = [shlex.split(line, comments=True)[1:] for line in lines if line.lower().split()[:1] == ["host"]]
        return {name for names in named for name in names}


def _gang_addresses(hosts: dict[str, _Description]) -> dict[str, str]:
    """Of those that have a private one."""
    addresses = {}
    for host, found in hosts.items():
        with suppress(ValueError):
            addresses[host] = require_private(found.gang_address or "")
    return addresses


def _all_failed(answers: dict[str, Any]) -> bool:
    return all(isinstance(answer, ProviderError) for answer in answers.values())


@cache
def _pip() -> str:
    """This installation's pip, zipped and in base64. It is pure Python."""
    package = Path(str(files("pip")))
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in package.rglob("*"):
            if file.is_file() and file.suffix not in (".pyc", ".exe"):
                archive.writestr(file.relative_to(package.parent).as_posix(), file.read_bytes())
    return base64.b64encode(out.getvalue()).decode()
