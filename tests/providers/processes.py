"""What the tests of `local` and `pool` see of worker processes, without asking a provider."""

import contextlib
from pathlib import Path

import psutil


def workers_under(root):
    """By their machines' names."""
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            command = process.cmdline()
            if "flash.worker" in command and Path(command[-1]).is_relative_to(root):
                found[Path(command[-1]).name] = process
    return found


def variables_of(root, name):
    worker = workers_under(root).get(name)
    return worker and worker.environ()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_workers(root):
    for worker in workers_under(root).values():
        worker.kill()
