"""Hosts as network namespaces on a bridge. The bridge and the test have one too, so the machine's is untouched."""

import ctypes
import os
import subprocess
import threading
from contextlib import ExitStack, contextmanager

import pytest

_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def _current():
    return os.open(f"/proc/self/task/{threading.get_native_id()}/ns/net", os.O_RDONLY)


@contextmanager
def _returning():
    """To this thread's namespace."""
    before = _current()
    try:
        yield
    finally:
        _LIBC.setns(before, _CLONE_NEWNET)
        os.close(before)


def _enter_new():
    if _LIBC.unshare(_CLONE_NEWNET):
        pytest.skip("needs network namespaces: run it as root, or under `unshare -rn`")
    _ip("link set lo up")


class Host:
    def __init__(self, number):
        self.name = f"host-{number}"
        self.address = f"10.77.0.{10 + number}"
        with _returning():
            _enter_new()
            self.namespace = _current()
        _ip(f"link add name {self.name} type veth peer name eth0 netns /proc/{os.getpid()}/fd/{self.namespace}")
        _ip(f"link set {self.name} master bridge0 up")
        with self.entered():
            _ip(f"address add {self.address}/24 dev eth0")
            _ip("link set eth0 up")

    @contextmanager
    def entered(self):
        """What is started meanwhile runs on this host."""
        with _returning():
            assert not _LIBC.setns(self.namespace, _CLONE_NEWNET)
            yield

    def unplug(self):
        _ip(f"link set {self.name} down")


HUB = "10.77.0.1"


@contextmanager
def hosts(count):
    """Meanwhile, this thread and what it starts are at HUB on their network."""
    with _returning(), ExitStack() as stack:
        _enter_new()
        _ip("link add name bridge0 type bridge")
        _ip(f"address add {HUB}/24 dev bridge0")
        _ip("link set bridge0 up")
        made = [Host(number) for number in range(count)]
        for host in made:
            stack.callback(os.close, host.namespace)
        yield made
