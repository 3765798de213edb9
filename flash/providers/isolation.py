"""Keeps a run's code from the keys of the processes around it, although all of them have one user."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from landlock import FSAccess, LandlockError, Ruleset, landlock_abi_version

# A pool member sets it for its workers: the folder that their runs must not read.
PRIVATE_FOLDER = "FLASH_PRIVATE_FOLDER"

_PR_SET_DUMPABLE = 4
_PR_CAPBSET_DROP = 24
# With any of these, root could read other processes or hidden files after all. The numbers are linux/capability.h's.
_CAPABILITIES = {
    "DAC_READ_SEARCH": 2,
    "SYS_MODULE": 16,
    "SYS_RAWIO": 17,
    "SYS_PTRACE": 19,
    "SYS_ADMIN": 21,
    "MKNOD": 27,
    "PERFMON": 38,
    "BPF": 39,
}
# The last two keep a hidden file or folder from being moved to where it could be read.
_GUARDED = FSAccess.READ_FILE | FSAccess.REFER | FSAccess.REMOVE_DIR

T = TypeVar("T")


def erase_variables(names: Iterable[str]) -> None:
    """Unsets them, and blanks the copies that the process began with, which /proc and `ps` would go on showing."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    for name in names:
        if address := getenv(os.fsencode(name)):
            ctypes.memset(address, 0, len(ctypes.string_at(address)))
        os.environ.pop(name, None)


def hide_process() -> None:
    """On Linux, its user's other processes can then read neither its memory nor its variables or descriptors."""
    _prctl(_PR_SET_DUMPABLE, 0)


def can_hide_files() -> bool:
    """Landlock's first version will not do: it forbids every move between folders, which libraries rely on."""
    try:
        return sys.platform == "linux" and landlock_abi_version() >= 2
    except LandlockError:
        return False


def start_isolated(start: Callable[[], T], private: Path, own: Iterable[Path]) -> T:
    """Calls `start`. Its processes can look into no others, and read nothing of `private` but `own`."""

    def restrict_and_start() -> T:
        for capability in _CAPABILITIES.values():
            _prctl(_PR_CAPBSET_DROP, capability)  # Refused unless this is root, who alone would have them.
        if can_hide_files():
            rules = Ruleset(_GUARDED)
            for path in [*_all_but(private), *(path for path in own if not private.is_relative_to(path))]:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    rules.allow(path, rules=_GUARDED if path.is_dir() else FSAccess.READ_FILE)
            rules.apply()
        return start()

    with ThreadPoolExecutor(1) as thread:  # The restrictions hold for one thread and its children, and for good.
        return thread.submit(restrict_and_start).result()


def _all_but(private: Path) -> Iterator[Path]:
    """Landlock can only allow, so this is all that lies beside `private` and beside each folder above it."""
    for path in [private, *private.parents][:-1]:
        with contextlib.suppress(PermissionError):
            # A link may lead into `private`. Any other target is allowed where it lies.
            yield from (other for other in path.parent.iterdir() if other != path and not other.is_symlink())


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
