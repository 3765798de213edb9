"""On PYTHONPATH, this takes from a process what a Mac lacks, and tells Flash's own code that it runs on one.

psutil is let through, since it has a backend of its own there. What Flash's code tries all the same is written to the
file that NOT_ON_MACOS_LOG names.
"""

import importlib
import os
import sys
from types import ModuleType

LINUX_CALLS = (
    "eventfd fdatasync getxattr memfd_create O_PATH O_TMPFILE pidfd_open pipe2 posix_fadvise posix_fallocate "
    "sched_getaffinity sched_setaffinity splice unshare"
)


def package_of(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]


class Sys(ModuleType):
    @property
    def platform(self):
        return "darwin" if package_of(sys._getframe(1)) == "flash" else "linux"


def caller(frame):
    while frame and package_of(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    return package_of(frame) if frame else ""


def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int | None):
        wanted = os.fsdecode(arguments[0])
        is_lacking = f"{wanted}/".startswith(("/proc/", "/sys/", "/dev/shm/"))
    elif event == "ctypes.dlsym":
        wanted = arguments[1]
        is_lacking = wanted in ("prctl", "syscall")
    else:
        return
    if is_lacking and (package := caller(sys._getframe(1))) != "psutil":
        if package in ("flash", "landlock") and "NOT_ON_MACOS_LOG" in os.environ:
            with open(os.environ["NOT_ON_MACOS_LOG"], "a") as log:  # noqa: PTH123
                print(wanted, file=log)
        raise FileNotFoundError(2, "not on macOS", wanted)


for name in LINUX_CALLS.split():
    vars(os).pop(name, None)
    if name in os.__all__:
        os.__all__.remove(name)
sys.__class__ = Sys
importlib._bootstrap._new_module = ModuleType  # Or each later module would be a Sys too.
sys.addaudithook(refuse)
