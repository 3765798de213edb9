"""A laptop that accepts no connection, and beyond its one link the three fake clouds and a host to log in to.

    laptop (192.0.2.1) ── internet (192.0.2.2, and the machines' public addresses) ── a namespace for each machine

A machine runs the very command that its cloud was given, so its sshd is a real one. Only installing is left out.
"""

import os
import shlex
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from socket import socket

import psutil

from flash.common.processes import is_alive
from tests.support.fakes.cloud_host import Host
from tests.support.fakes.lambda_cloud import FakeLambda
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.command import Flash
from tests.support.harness.namespaces import LoginHost, NetworkNamespace, PortMapping, with_sshds_accounts
from tests.support.harness.services import program
from tests.support.paths import ROOT

LAPTOP = "192.0.2.1"
INTERNET = "192.0.2.2"
CLOCK_PATH = Path(__file__).with_name("shifted_clock")
NO_CONNECTIONS = (
    "nft 'add table ip laptop; add chain ip laptop input { type filter hook input priority 0; };"
    " add rule ip laptop input iifname wifi tcp flags & (syn | ack) == syn drop'"
)


class ShiftedClock:
    """Real time, plus what the test adds. The clouds, the server and the workers all go by it."""

    sleep = staticmethod(time.sleep)

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.variables = {"TEST_CLOCK": str(folder), "PYTHONPATH": f"{CLOCK_PATH}:{ROOT}"}
        self._ahead = 0
        self.advance(0)

    def time(self):
        return time.time() + self._ahead

    def advance(self, seconds):
        self._ahead += seconds
        (self.folder / "next").symlink_to(str(self._ahead))
        (self.folder / "next").replace(self.folder / "ahead")

    def hold_trainers(self):
        (self.folder / "hold").touch()

    def release_trainers(self):
        (self.folder / "hold").unlink()

    def trainers(self):
        """Those that have started and not yet exited."""
        pids = [int(file.name.removeprefix("trainer-")) for file in self.folder.glob("trainer-*")]
        return [one for one in psutil.process_iter() if one.pid in pids and is_alive(one)]


class Laptop(Flash):
    def __init__(self, namespace, data_dir, **variables):
        super().__init__(data_dir, **variables)
        self.program = [*namespace.prefix, *self.program]


class _RemoteHost(Host):
    def __init__(self, internet, cloud, folder):
        super().__init__(cloud, folder, **internet.clock.variables)
        self._internet = internet
        self._port = self._server.server_port
        (folder / "bin/sshd").symlink_to(program("sshd"))
        internet.map(internet.outside, (INTERNET, self._port), socket, self._port)
        self.settings[f"FLASH_{cloud.name.upper()}_URL"] = f"http://{INTERNET}:{self._port}{cloud.base}"

    def confined(self, machine, command):
        internet = self._internet
        home = self.home(machine)
        worker = shlex.join([*self.worker, str(home / "attempt")])
        write_program(home / ".flash/boot/bin/flash-worker-start", f"mkdir -p attempt; exec {worker}")
        inside = internet.namespace()
        inside.run(f"ip address add {INTERNET}/32 dev lo")
        internet.map(inside, (INTERNET, self._port), socket, self._port)  # For ending itself.
        if machine.public_ssh:
            internet.outside.run(f"ip address replace {machine.public_ssh[0]}/24 dev wan")
            internet.map(internet.outside, machine.public_ssh, inside.socket, 22)
        return [*inside.prefix, *with_sshds_accounts(home, ["env", f"TMPDIR={home}", *command])]


class Internet(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.clock = ShiftedClock(folder / "clock")
        self.laptop = self.namespace()
        self.outside = self.namespace()
        self.laptop.run(f"ip link add wifi type veth peer name wan netns {self.outside.pid}")
        for namespace, device, address in ((self.laptop, "wifi", LAPTOP), (self.outside, "wan", INTERNET)):
            namespace.run(f"ip address add {address}/24 dev {device}")
            namespace.run(f"ip link set {device} up")
        self.laptop.run(NO_CONNECTIONS)
        self.hosts = {}
        self.settings = {"HF_HUB_OFFLINE": "1"}
        for fake in (FakeRunPod, FakeLambda, FakeVast):
            self.hosts[fake.name] = self.enter_context(_RemoteHost(self, fake(self.clock), folder / fake.name))
            self.settings |= self.hosts[fake.name].settings
        self.clouds = {name: host.cloud for name, host in self.hosts.items()}
        self.lab = self._login_host()

    def namespace(self):
        namespace = NetworkNamespace()
        self.callback(namespace.close)
        return namespace

    def map(self, *mapping):
        self.callback(PortMapping(*mapping).close)

    def flash(self):
        return Laptop(self.laptop, self.folder / "data", **self.settings, **self.clock.variables)

    def set_link(self, state):
        self.outside.run(f"ip link set wan {state}")

    def _login_host(self):
        folder = self.folder / "lab"
        python = f'PYTHONPATH={CLOCK_PATH}:$PYTHONPATH exec {sys.executable} "$@"'
        write_program(folder / "python", python)
        # In place of `sh install.sh PREFIX`.
        write_program(folder / "bin/sh", f'mkdir -p "$2/bin" && cp {folder}/python "$2/bin"')
        write_program(folder / "bin/python3", f'exec {sys.executable} "$@"')
        variables = {"PATH": f"{folder}/bin:{os.defpath}", "TEST_CLOCK": self.clock.folder, "OMP_NUM_THREADS": 1}
        inside = self.namespace()
        host = LoginHost(folder, 22, variables, inside.prefix)
        self.callback(host.stop)
        self.callback(host.end_machines)
        self.map(self.outside, (INTERNET, 2222), inside.socket, 22)
        (folder / "config").write_text(host.config("lab", INTERNET, 2222))
        self.settings["FLASH_SSH_CONFIG"] = str(folder / "config")
        return host


def write_program(file, script):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)
