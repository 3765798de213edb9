"""The files that sandboxed code may open, as a Landlock ruleset."""

import contextlib
import ctypes
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from landlock import FSAccess, Ruleset

from flash.envs.server import PACKAGES_VARIABLE

_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"),
    *("/usr/share/zoneinfo", "/etc/mime.types", "/dev/urandom"),
)


def package_folders() -> list[str]:
    """Where libraries are installed. Not all of sys.path, which also has the environment's rows and their answers."""
    own = [os.environ[PACKAGES_VARIABLE]] if PACKAGES_VARIABLE in os.environ else []
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [*own, *users, *site.getsitepackages()]


@contextlib.contextmanager
def ruleset_for(folder: Path, streams: Iterable[int]) -> Iterator[int]:
    """A descriptor of the rules that allow changes in `folder` and the open `streams`, and reading in the libraries."""
    ctypes.set_errno(0)  # The library would take an earlier call's error for its own.
    rules = Ruleset()
    try:
        rules.allow(folder)
        # Programs open their streams again, as /dev/stdin and /dev/stdout.
        rules.allow(os.devnull, *(f"/proc/self/fd/{stream}" for stream in streams), rules=FSAccess.all_file())
        # conda keeps the C libraries of Python's modules beside it.
        pythons = [sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib", *package_folders()]
        for path in map(Path, [*_SYSTEM, *pythons]):
            if path.exists():
                listing = FSAccess.READ_DIR if path.is_dir() else FSAccess(0)
                rules.allow(path, rules=FSAccess.READ_FILE | listing)
        yield rules._fd
    finally:
        os.close(rules._fd)
