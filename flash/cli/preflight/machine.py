"""Whether this computer can train: for `flash doctor`, and before it joins a pool."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from flash import __version__
from flash.cli.output.machines import describe_gpus
from flash.core.checkup import Check
from flash.core.machines import Device
from flash.plan.gpus import CUDA_VERSION, DRIVER_VERSION
from flash.providers.base import ProviderError
from flash.providers.host.gpus import InstalledGpu, is_old_driver, read_gpus

LOW_DISK_GB = 10
_USE_CPU = "or set FLASH_DEVICE=cpu to train on the CPU"
# In a process of its own: torch is heavy, and would keep a hold on the GPU.
_TRY_TORCH = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} cannot use a GPU")
for index in range(torch.cuda.device_count()):
    if torch.cuda.get_device_capability(index) < (8, 0):
        sys.exit(f"{torch.cuda.get_device_name(index)} has no bf16")
"""


def check_python() -> Check:
    """Names the versions of Flash and Python."""
    detail = f"Flash {__version__} on Python {platform.python_version()} ({sys.executable})"
    return Check(subject="python", status="ok", detail=detail)


def check_extra(subject: str, extra: str | None, modules: Sequence[str]) -> Check:
    """Whether the modules of one of Flash's extras, or of Flash itself, are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        advice = "install Flash again" + (f" with its [{extra}] extra" if extra else "")
        return Check(subject=subject, status="failed", detail=f"{', '.join(missing)} not installed", advice=advice)
    return Check(subject=subject, status="ok", detail=f"{', '.join(modules)} installed")


def check_training(device: Device | None) -> tuple[list[InstalledGpu], list[Check]]:
    """The GPUs that runs would use, and the checks of those and of the trainer."""
    gpus, found = _find_gpus(device)
    if not gpus:
        return [], [found, check_extra("trainer", "train", ["torch", "peft"])]
    trainer = check_extra("trainer", "gpu", ["torch", "peft", "vllm"])
    return gpus, [found, _check_driver(gpus[0].driver), trainer]


def check_data_folder(folder: Path) -> Check:
    """Whether it can be written, and has room."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        free = shutil.disk_usage(nearest).free / 10**9
    except OSError as error:
        detail = f"{folder} cannot be written: {error.strerror}"
        advice = "set FLASH_DATA_DIR to a folder of your own"
        return Check(subject="data folder", status="failed", detail=detail, advice=advice)
    detail = f"{folder}, {free:,.0f} GB free"
    if free < LOW_DISK_GB:
        advice = "make room for checkpoints, or set FLASH_DATA_DIR to a larger disk"
        return Check(subject="data folder", status="warning", detail=detail, advice=advice)
    return Check(subject="data folder", status="ok", detail=detail)


def _find_gpus(device: Device | None) -> tuple[list[InstalledGpu], Check]:
    if device == "cpu":
        return [], Check(subject="cards", status="off", detail="not used, since FLASH_DEVICE is cpu")
    try:
        gpus = read_gpus()
    except ProviderError as error:
        advice = f"mend the NVIDIA driver (after an upgrade, reboot), {_USE_CPU}"
        return [], Check(subject="cards", status="failed", detail=str(error), advice=advice)
    if gpus:
        return gpus, Check(subject="cards", status="ok", detail=describe_gpus(gpus))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    detail = "nvidia-smi is absent or lists none" if visible is None else f"none with CUDA_VISIBLE_DEVICES={visible}"
    if device == "cuda":
        advice = f"FLASH_DEVICE is cuda, so make a GPU visible, {_USE_CPU}"
        return [], Check(subject="cards", status="failed", detail=detail, advice=advice)
    return [], Check(subject="cards", status="off", detail=f"{detail}, so this machine trains on its CPU")


def _check_driver(driver: str) -> Check:
    """torch has the last word: an older driver serves an older build, or one with NVIDIA's compatibility libraries."""
    tried = find_spec("torch") is not None
    trouble = _try_torch() if tried else ""
    if is_old_driver(driver) and (trouble or not tried):
        detail = f"{driver} is too old for CUDA {CUDA_VERSION}"
        advice = f"install NVIDIA driver {DRIVER_VERSION} or later, {_USE_CPU}"
    elif trouble.endswith("bf16"):
        detail = trouble
        advice = f"use Ampere or later GPUs, hiding the others with CUDA_VISIBLE_DEVICES, {_USE_CPU}"
    elif trouble:
        detail = f"{driver}, but {trouble}"
        advice = f"install Flash again with its [gpu] extra, {_USE_CPU}"
    else:
        return Check(subject="driver", status="ok", detail=f"{driver}, and torch can use the GPUs" if tried else driver)
    return Check(subject="driver", status="failed", detail=detail, advice=advice)


def _try_torch() -> str:
    """Why it cannot train on the GPUs, or nothing."""
    try:
        trial = subprocess.run([sys.executable, "-P", "-c", _TRY_TORCH], capture_output=True, text=True, timeout=300)
    except subprocess.TimeoutExpired:
        return "torch hangs when it looks for a GPU"
    return (trial.stderr.strip().rpartition("\n")[2] or "torch crashes") if trial.returncode else ""
