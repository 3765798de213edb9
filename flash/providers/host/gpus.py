"""The GPUs in this computer, and how they are shared out among runs."""

import os
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import psutil
from pydantic import BaseModel, ConfigDict, Field

from flash.core.errors import first_line
from flash.core.machines import CPU, Offer
from flash.plan.gpus import DRIVER_VERSION, identify
from flash.providers.base import NoCapacityError, ProviderError

_QUERY = ("--query-gpu=index,uuid,memory.total,driver_version,mig.mode.current,name", "--format=csv,noheader,nounits")
_LIST = ("-L",)
SMI_QUERIES = (_QUERY, _LIST)
_SLICE = re.compile(r"MIG (\S*?(\d+)gb\S*) +Device +\d+: \(UUID: (MIG-[^)]+)\)")
# A MIG slice is named for a round number that is a little above what it has.
_SLICE_SHARE = 0.95

NvidiaSmi = Callable[[tuple[str, ...]], subprocess.CompletedProcess[str] | None]
"""Answers one of SMI_QUERIES, or gives None where there is no driver."""


class InstalledGpu(BaseModel):
    """A GPU or a MIG slice, as nvidia-smi reports it."""

    model_config = ConfigDict(frozen=True)

    index: int
    uuid: str
    name: str
    memory_gib: float = Field(gt=0, allow_inf_nan=False)
    driver: str

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def kind(self) -> str:
        """Only GPUs of one kind work together."""
        return f"{self.name}/{self.memory_gib:.0f}"

    @property
    def gpu(self) -> str:
        """Its class, or else the driver's name for it."""
        known = None if self.is_slice else identify(self.name, self.memory_gib)
        return known.name if known else self.name


def installed_gpus() -> list[InstalledGpu]:
    """Those that this process may use. None where the driver is absent or broken."""
    try:
        return read_gpus()
    except ProviderError:
        return []


def read_gpus() -> list[InstalledGpu]:
    """The same, but a driver that is there and broken is an error."""
    return gpus_in(_run_nvidia_smi, os.environ.get("CUDA_VISIBLE_DEVICES"), host_memory_gib())


def gpus_in(smi: NvidiaSmi, visible: str | None, memory_gib: float) -> list[InstalledGpu]:
    """Those of any computer, from its nvidia-smi, its CUDA_VISIBLE_DEVICES and its RAM."""
    if visible in ("", "-1"):
        return []
    gpus = [gpu for line in _ask(smi, _QUERY).splitlines() for gpu in _parse(line, smi, memory_gib)]
    if visible is None:
        return gpus
    chosen: list[InstalledGpu] = []
    for entry in map(str.strip, visible.split(",")):
        named = [gpu for gpu in gpus if entry == str(gpu.index) or ("-" in entry and gpu.uuid.startswith(entry))]
        if not named:
            break  # CUDA, too, ignores all from the first entry that it does not know.
        chosen.append(named[0])
    return list(dict.fromkeys(chosen))


def is_old_driver(version: str) -> bool:
    """Whether NVIDIA's driver is known to be too old for the workers' CUDA."""
    major = version.partition(".")[0]
    return major.isdecimal() and int(major) < DRIVER_VERSION


def gpu_offers(
    provider: str, gpus: Sequence[InstalledGpu], in_use: Iterable[str], counts: Sequence[int], runs_per_gpu: int = 1
) -> list[Offer]:
    """One offer for each kind and count. `in_use` has a GPU's UUID once for each run that holds it."""
    load = Counter(in_use)
    kinds = defaultdict(list)
    for gpu in gpus:
        kinds[gpu.kind].append(gpu)
    return [
        Offer(
            provider=provider,
            gpu=alike[0].gpu,
            count=count,
            memory_gib=min(gpu.memory_gib for gpu in alike),
            available=sum(load[gpu.uuid] < runs_per_gpu for gpu in alike) >= count,
            key=kind,
        )
        for kind, alike in kinds.items()
        for count in counts
        if count <= (1 if alike[0].is_slice else len(alike))
    ]


def cpu_offer(provider: str, available: bool) -> Offer:
    """This computer without its GPUs."""
    return Offer(provider=provider, gpu=CPU, count=1, memory_gib=host_memory_gib(), available=available, key=CPU)


def pick_gpus(
    offer: Offer, gpus: Sequence[InstalledGpu], in_use: Iterable[str], runs_per_gpu: int = 1
) -> list[InstalledGpu]:
    """The least used GPUs for one of `gpu_offers`. They may have been taken since it was made."""
    load = Counter(in_use)
    free = [gpu for gpu in gpus if gpu.kind == offer.key and load[gpu.uuid] < runs_per_gpu]
    if len(free) < offer.count:
        raise NoCapacityError(f"{offer.count} x {offer.gpu} are needed, and {len(free)} are free")
    return sorted(free, key=lambda gpu: load[gpu.uuid])[: offer.count]


def host_memory_gib() -> float:
    """This computer's RAM."""
    return round(psutil.virtual_memory().total / 2**30, 1)


def _parse(line: str, smi: NvidiaSmi, host_gib: float) -> list[InstalledGpu]:
    fields = [field.strip() for field in line.split(",", 5)]
    if len(fields) != 6 or not fields[0].isdecimal():
        return []  # Warnings come among the rows.
    index, uuid, mib, driver, mig, name = fields
    # A GPU that shares the computer's memory reports none of its own.
    memory = round(int(mib) / 1024, 2) if mib.isdecimal() and int(mib) else host_gib
    gpu = InstalledGpu(index=int(index), uuid=uuid, name=name, memory_gib=memory, driver=driver)
    if mig != "Enabled":
        return [gpu]
    listing = _ask(smi, _LIST).partition(uuid)[2].partition("\nGPU ")[0]
    return [
        gpu.model_copy(update={"uuid": own, "name": f"{name} MIG {profile}", "memory_gib": int(gb) * _SLICE_SHARE})
        for profile, gb, own in _SLICE.findall(listing)
    ]


def _run_nvidia_smi(arguments: tuple[str, ...]) -> subprocess.CompletedProcess[str] | None:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=False)
    except FileNotFoundError:
        return None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProviderError(f"nvidia-smi failed: {first_line(error)}") from None


def _ask(smi: NvidiaSmi, arguments: tuple[str, ...]) -> str:
    answer = smi(arguments)
    if answer is None:
        return ""
    if answer.returncode and "GPU-" not in answer.stdout:  # With one broken GPU, it still lists the others.
        words = " ".join((answer.stdout + answer.stderr).split()) or f"status {answer.returncode}"
        raise ProviderError(f"nvidia-smi failed: {words}")
    return answer.stdout
