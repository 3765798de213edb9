"""Keeps a run's code from the keys of the processes around it, although all of them have one user."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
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
_CHANGES = (
    FSAccess.WRITE_FILE
    | FSAccess.REMOVE_FILE
    | FSAccess.REMOVE_DIR
    | FSAccess.MAKE_REG
    | FSAccess.MAKE_DIR
    | FSAccess.MAKE_SYM
    | FSAccess.REFER
)
# The others mean something only for a folder.
_FILE_RIGHTS = FSAccess.READ_FILE | FSAccess.WRITE_FILE | FSAccess.TRUNCATE

T = TypeVar("T")


@dataclass
class FileAccess:
    """Whatever is not named may be read and changed, as far as the user may."""

    hidden: list[Path]
    read_only: list[Path]
    own: list[Path]
    """These are open also where they lie in one of the others. So is a read-only folder that lies in a hidden one."""

    def can_create_in(self, folder: Path) -> bool:
        """Landlock can only allow whole folders, so nothing can be made right above a guarded one."""
        return not any(path.resolve().is_relative_to(folder.resolve()) for path in self.hidden + self.read_only)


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


def start_isolated(start: Callable[[], T], access: FileAccess) -> T:
    """Calls `start`. Its processes can look into no others, and reach files as `access` says."""

    def restrict_and_start() -> T:
        for capability in _CAPABILITIES.values():
            _prctl(_PR_CAPBSET_DROP, capability)  # Refused unless this is root, who alone would have them.
        if can_hide_files():
            _rules_of(access).apply()
        return start()

    with ThreadPoolExecutor(1) as thread:  # The restrictions hold for one thread and its children, and for good.
        return thread.submit(restrict_and_start).result()


def _rules_of(access: FileAccess) -> Ruleset:
    changes = _CHANGES | FSAccess.TRUNCATE if landlock_abi_version() >= 3 else _CHANGES
    rules = Ruleset(FSAccess.READ_FILE | changes)
    hidden = [path.resolve() for path in access.hidden]
    read_only = [path.resolve() for path in access.read_only]
    own = [path.resolve() for path in access.own]

    def allow(paths: Iterable[Path], rights: FSAccess) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                rules.allow(path, rules=rights if path.is_dir() else rights & _FILE_RIGHTS)

    def above_none(paths: list[Path]) -> list[Path]:
        return [path for path in paths if not any(path in other.parents for other in hidden)]

    allow([*_all_but(hidden), *above_none(read_only + own)], FSAccess.READ_FILE)
    allow([*_all_but(hidden + read_only), *above_none(own)], changes)
    return rules


def _all_but(guarded: list[Path]) -> Iterator[Path]:
    """Landlock can only allow, so this is all that lies beside a guarded path and beside each folder above one."""
    above = {folder for path in guarded for folder in path.parents}
    for folder in above:
        if any(folder.is_relative_to(path) for path in guarded):
            continue
        with contextlib.suppress(FileNotFoundError, PermissionError):
            # A link may lead into a guarded path. Any other target is allowed where it lies.
            entries = [entry for entry in folder.iterdir() if not entry.is_symlink()]
            yield from (entry for entry in entries if entry not in above and entry not in guarded)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
