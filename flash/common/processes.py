"""Finds and kills the processes that another has started."""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

KILL_SECONDS = 10
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> bool:
    """Keeps a descendant that loses its parent among this process's own. Returns whether the system can do that."""
    return sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def descendants(pid: int | None = None) -> list[psutil.Process]:
    """Of that process, or of this one."""
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def kill_all(find: Callable[[], Iterable[psutil.Process]], seconds: float = KILL_SECONDS) -> set[psutil.Process]:
    """Kills what `find` gives until none is left, since one may start another first. Returns those that do not die."""
    deadline = time.monotonic() + seconds
    doomed = set(filter(is_alive, find()))
    while doomed:
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        doomed = set(filter(is_alive, doomed.union(find())))
        if time.monotonic() > deadline:
            break
    return doomed


def end_descendants(seconds: float = KILL_SECONDS) -> bool:
    """Kills and reaps all of this process's own. Returns whether they are gone."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                kill_all(descendants, deadline - time.monotonic())
        except ChildProcessError:  # The kernel's word that none is left, which a listing cannot give.
            return True
    return False


def is_alive(process: psutil.Process) -> bool:
    """A zombie is not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
