"""The `local` provider: a machine is a worker process on this computer, with a folder of its own."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from flash.core.settings import Device, Settings


class LocalProvider:
    name = "local"
    hourly_usd = 0.0

    def __init__(self, settings: Settings) -> None:
        self.capacity = settings.local_runs
        self._root = settings.data_dir / "machines"
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def launch(self, machine: str, variables: Mapping[str, str]) -> None:
        folder = self._root / machine
        folder.mkdir(parents=True)
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
        self._children[machine] = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "flash.worker", str(folder)],
            env={**inherited, **variables, "FLASH_DEVICE": variables.get("FLASH_DEVICE") or detect_device()},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # It outlives the plane, and its whole group can be ended at once.
        )
        (folder / "pid").write_text(str(process.pid))

    def running(self) -> set[str]:
        return {file.parent.name for file in self._root.glob("*/pid") if _is_worker(file.parent)}

    def terminate(self, machine: str) -> None:
        folder = self._root / machine
        if (group := _worker_pid(folder)) and any(_works_in(process, group, folder) for process in psutil.pids()):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        if child := self._children.pop(machine, None):
            child.wait()
        shutil.rmtree(folder, ignore_errors=True)


def detect_device() -> Device:
    """Asks the driver, not torch: a machine with a card and the wrong torch should fail, not crawl on its CPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "cpu"
    try:
        cards = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=False).stdout
    except FileNotFoundError:
        return "cpu"
    return "cuda" if cards.startswith("GPU ") else "cpu"


def _worker_pid(folder: Path) -> int | None:
    try:
        return int((folder / "pid").read_text())
    except (OSError, ValueError):
        return None


# After a reboot a recorded id may belong to a stranger, so a process counts only if it is tied to the folder.
def _is_worker(folder: Path) -> bool:
    try:
        return (pid := _worker_pid(folder)) is not None and str(folder) in psutil.Process(pid).cmdline()
    except psutil.Error:
        return False


def _works_in(pid: int, group: int, folder: Path) -> bool:
    try:
        return os.getpgid(pid) == group and Path(psutil.Process(pid).cwd()).is_relative_to(folder)
    except (OSError, psutil.Error):
        return False
