"""Workers as processes on this computer. Each has a folder, through which a later process finds it again."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import psutil

from flash.common.processes import descendants, is_alive, kill_all
from flash.core.errors import NO_SPACE_ERRNOS, DiskFullError
from flash.core.machines import CLOUDS
from flash.providers.base import DeclinedError, Machine, ProviderError

# Handed down from the worker, so that a process is found even after it has lost its parent and left its session.
_MARK = "FLASH_MACHINE_FOLDER"
_WITHHELD = re.compile(
    r".*_API_KEY|FLASH_.*(KEY|TOKEN|SECRET|PASSWORD|DATABASE|RENTED).*|CONTAINER_ID|KUBECONFIG"
    rf"|({'|'.join(CLOUDS).upper()})_.*|FLASH_ARTIFACTS_URL|AWS_.*|PG[A-Z]+"
)
_NAME = re.compile(r"[a-z0-9][a-z0-9-]*")


class _NoRoomToStartError(ProviderError, DiskFullError):
    """The worker's folder could not be written."""


class WorkerProcesses:
    """Starts, lists and kills the workers whose folders are under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._starting = threading.Lock()

    def start(self, name: str, variables: Mapping[str, str], gpus: Sequence[str]) -> None:
        """`gpus` are UUIDs."""
        folder = self._folder(name)
        inherited = {key: value for key, value in os.environ.items() if not _WITHHELD.fullmatch(key)}
        own = {_MARK: str(folder), "FLASH_DEVICE": "cpu"}
        if gpus:
            own |= {"FLASH_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        with self._starting:
            try:
                folder.mkdir(mode=0o700, parents=True)
                (folder / "cards.json").write_text(json.dumps(list(gpus)))
                self._children[name] = process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "flash.worker", str(folder)],
                    env={**inherited, **own, **variables},
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # It outlives its starter, and no Ctrl-C reaches it.
                )
                (folder / "pid").write_text(str(process.pid))
            except OSError as error:
                if error.errno in NO_SPACE_ERRNOS:
                    raise _NoRoomToStartError("the machine's disk ran out of space while its worker started") from None
                raise ProviderError(f"the worker could not be started: {error}") from None

    def machines(self) -> list[Machine]:
        found = []
        with self._starting:
            for folder in sorted(self._root.glob("*/")):
                with contextlib.suppress(FileNotFoundError):  # It was ended just now.
                    found += [self._machine(folder)] if _NAME.fullmatch(folder.name) else []
        return found

    def gpus_in_use(self) -> list[list[str]]:
        """The UUIDs of the GPUs of each worker that still has a process."""
        folders = [(self._root / machine.name, machine.state) for machine in self.machines()]
        return [_gpus_of(folder) for folder, state in folders if state == "running" or _processes_of(folder)]

    def end(self, name: str) -> None:
        folder = self._folder(name)
        # A GPU is free only once its process has gone.
        if survivors := kill_all(lambda: _processes_of(folder)):
            raise ProviderError(f"{name} has processes that do not die: {[process.pid for process in survivors]}")
        if child := self._children.pop(name, None):
            child.kill()
            child.wait()
        # Files that cannot be deleted must not keep the machine listed.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            shutil.rmtree(folder.rename(folder.with_name(f"{name}.{time.time_ns()}")), ignore_errors=True)

    def _machine(self, folder: Path) -> Machine:
        name = folder.name
        child = self._children.get(name)
        created_at = datetime.fromtimestamp((folder / "pid" if _pid_of(folder) else folder).stat().st_mtime, UTC)
        if child.poll() is None if child else _has_worker(folder):
            return Machine(name, name, "running", created_at=created_at)
        detail = f"its worker exited with status {child.returncode}" if child else "its worker has exited"
        return Machine(name, name, "failed", created_at=created_at, detail=detail)

    def _folder(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise DeclinedError(f"`{name}` is not a machine's name")
        return self._root / name


def _gpus_of(folder: Path) -> list[str]:
    try:
        return json.loads((folder / "cards.json").read_bytes())
    except (OSError, ValueError):  # It was ended just now.
        return []


def _pid_of(folder: Path) -> int | None:
    try:
        return int((folder / "pid").read_text())
    except (OSError, ValueError):
        return None


# After a reboot a recorded id may belong to a stranger, so a process counts only if it is tied to the folder.
def _has_worker(folder: Path) -> bool:
    pid = _pid_of(folder)
    try:
        return pid is not None and str(folder) in psutil.Process(pid).cmdline()
    except psutil.Error:
        return False


def _processes_of(folder: Path) -> set[psutil.Process]:
    """Those that are tied to the folder, all in their sessions, and all that descend from any of these."""
    worker = _pid_of(folder)
    sessions = {}
    tied = {worker} if _has_worker(folder) else set()  # A pool's worker shows its command line, and nothing else.
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if is_alive(process):
                sessions[process] = session = os.getsid(process.pid)
                marked = process.environ().get(_MARK) == str(folder)
                if marked or (session == worker and Path(process.cwd()).is_relative_to(folder)):
                    tied.add(session)
    found = {process for process, session in sessions.items() if session in tied - {os.getsid(0)}}
    for process in list(found):
        found.update(descendants(process.pid))
    return found
