"""The limits that the kernel cannot keep for a sandbox's process: time, resident memory, threads and writes."""

import contextlib
import os
import select
import time
from pathlib import Path
from typing import Literal

MAX_THREADS = 64
MAX_WRITTEN_MIB = 16
_POLL_MILLISECONDS = 20
# Fields of proc_pid_stat(5), counted from the one after the process's name.
_STATE = 0
_USER_TICKS = 11
_SYSTEM_TICKS = 12
_THREADS = 17
_RESIDENT_PAGES = 21

Limit = Literal["time", "memory", "threads", "writes"]


def watch(pid: int, timeout: float, memory_mib: int) -> Limit | None:
    """Waits until the process ends or passes a limit, and names that limit. The caller then kills it."""
    process = Path("/proc", str(pid))
    descriptor = os.pidfd_open(pid)
    try:
        ended = select.poll()
        ended.register(descriptor, select.POLLIN)
        clock = _Clock()
        while not ended.poll(_POLL_MILLISECONDS):
            status = _status_of(process)
            if int(status[_THREADS]) > MAX_THREADS:
                return "threads"
            if int(status[_RESIDENT_PAGES]) * os.sysconf("SC_PAGE_SIZE") > memory_mib << 20:
                return "memory"
            cpu_seconds = (int(status[_USER_TICKS]) + int(status[_SYSTEM_TICKS])) / os.sysconf("SC_CLK_TCK")
            if clock.advance(cpu_seconds, _is_runnable(process)) > timeout:
                return "time"
            try:
                if _written_bytes(process) > MAX_WRITTEN_MIB << 20:
                    return "writes"
            except (PermissionError, ProcessLookupError):
                break  # Its main thread has ended.
        return None
    finally:
        os.close(descriptor)


class _Clock:
    """Leaves out the time in which a program waits for a CPU, so that a busy machine does not change a reward."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._cpu_seconds = 0.0
        self._read_at = time.monotonic()

    def advance(self, cpu_seconds: float, is_runnable: bool) -> float:
        now = time.monotonic()
        self._seconds += cpu_seconds - self._cpu_seconds if is_runnable else now - self._read_at
        self._cpu_seconds = cpu_seconds
        self._read_at = now
        return self._seconds


def _status_of(task: Path) -> list[str]:
    return (task / "stat").read_text().rpartition(")")[2].split()


def _is_runnable(process: Path) -> bool:
    for thread in (process / "task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
            if _status_of(thread)[_STATE] == "R":
                return True
    return False


def _written_bytes(process: Path) -> int:
    counts = dict(line.split(": ") for line in (process / "io").read_text().splitlines())
    # The first misses mapped files, and the second a file system in memory.
    return max(int(counts["wchar"]), int(counts["write_bytes"]))
