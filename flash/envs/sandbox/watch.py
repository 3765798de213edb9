"""The limits that the kernel cannot keep for a sandbox's process: its time, its threads and the sum of its writes."""

import os
import select
import time
from pathlib import Path
from typing import Literal

MAX_THREADS = 64
MAX_WRITTEN_MIB = 16
_POLL_MILLISECONDS = 20

Limit = Literal["time", "threads", "writes"]


def watch(pid: int, timeout: float) -> Limit | None:
    """Waits until the process ends or passes a limit, and names that limit. The caller then kills it."""
    process = Path("/proc", str(pid))
    descriptor = os.pidfd_open(pid)
    try:
        ended = select.poll()
        ended.register(descriptor, select.POLLIN)
        clock = _Clock()
        while not ended.poll(_POLL_MILLISECONDS):
            # These are the fields of proc_pid_stat(5), from the third on.
            fields = (process / "stat").read_text().rpartition(")")[2].split()
            cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            if clock.advance(cpu_seconds, is_runnable=fields[0] == "R") > timeout:
                return "time"
            if int(fields[17]) > MAX_THREADS:
                return "threads"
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


def _written_bytes(process: Path) -> int:
    counts = dict(line.split(": ") for line in (process / "io").read_text().splitlines())
    # The first misses mapped files, and the second a file system in memory.
    return max(int(counts["wchar"]), int(counts["write_bytes"]))
