"""Runs a command so that nothing it starts outlives it, even a daemon that left its session and lost its parent.

The supervisor ends as the command did. It kills the command on SIGTERM, and when its own parent is gone.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import NoReturn

from flash.common.processes import adopt_orphans, descendants, end_descendants, kill_all

PARENT_CHECK_SECONDS = 0.2


def supervised(command: Sequence[str], descriptors: Sequence[int], variables: Mapping[str, str]) -> list[str]:
    """The command line for that. The open `descriptors` and the `variables` are for `command` alone."""
    job = json.dumps([os.getpid(), command, descriptors, dict(variables)])
    return [sys.executable, "-P", "-m", "flash.common.supervisor", job]


def _supervise(parent: int, command: list[str], descriptors: list[int], variables: dict[str, str]) -> NoReturn:
    adopt_orphans()
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    child = os.posix_spawn(command[0], command, os.environ | variables)
    for number in (signal.SIGINT, signal.SIGHUP):  # A terminal sends these to the parent too, which decides.
        signal.signal(number, signal.SIG_IGN)
    for descriptor in descriptors:
        os.close(descriptor)
    threading.Thread(target=_kill_when_told, args=[stop, parent], daemon=True).start()
    ended = None
    while ended != child:  # The others are orphans, which would stay as zombies.
        ended, status = os.wait()
    end_descendants()
    _exit_as(os.waitstatus_to_exitcode(status))


def _kill_when_told(stop: threading.Event, parent: int) -> None:
    while not stop.wait(PARENT_CHECK_SECONDS) and os.getppid() == parent:
        pass
    kill_all(descendants)


def _exit_as(code: int) -> NoReturn:
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


if __name__ == "__main__":
    _supervise(*json.loads(sys.argv[1]))
