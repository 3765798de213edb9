"""Two replicas behind a balancer, and a pool member with a small disk of its own: all real processes."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from random import Random

import httpx
import psutil

from flash.client.connection import Connection
from tests.providers.processes import is_alive
from tests.support.harness.command import wait_until
from tests.support.harness.load_balancer import Balancer
from tests.support.harness.replica import Replica

_ON_SMALL_DISK = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=96m tmpfs "$0" && exec "$@"']


class Fleet(ExitStack):
    def __init__(self, folder, variables, seed):
        super().__init__()
        self.folder = folder
        self._member_dir = folder / "member"
        self.replicas = [Replica(folder, name, **variables) for name in ("first", "second")]
        self.balancer = self.enter_context(closing(Balancer(self.replicas, Random(seed))))

    def start(self):
        for replica in self.replicas:
            self.callback(replica.start().kill)
        (self.key,) = re.findall(r"flash_[\w-]{43}", "".join(replica.wait().output for replica in self.replicas))
        self.user = Connection(self.balancer.url, self.key, patience=120)
        self._member_dir.mkdir()
        prefix = [*_ON_SMALL_DISK, self._member_dir]
        self.has_small_disk = bool(shutil.which("unshare")) and not subprocess.run([*prefix, "true"]).returncode
        variables = {name: value for name, value in os.environ.items() if not name.startswith("FLASH_")}
        variables |= {"FLASH_DATA_DIR": str(self._member_dir), "FLASH_API_KEY": self.key, "FLASH_DEVICE": "cpu"}
        variables |= {"FLASH_LOCAL_RUNS": "3", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "flash", "worker", "join", self.balancer.url, "--name", "member"]
        command.append("--allow-no-isolation")
        with (self.folder / "member.log").open("w") as log:
            self.member = subprocess.Popen(
                prefix * self.has_small_disk + command, env=variables, stdout=log, stderr=log
            )
        self.callback(self._end_member)
        self.disk = self._member_dir
        if self.has_small_disk:
            self.disk = Path(f"/proc/{self.member.pid}/root{self._member_dir}")
        wait_until(lambda: self.get("/pool/members"))

    def get(self, path):
        return self.user.call("GET", path)

    def leader(self):
        for replica in self.replicas:
            with suppress(httpx.TransportError), replica.client(self.key) as client:
                if "\nflash_leader 1" in client.get("/metrics").text:
                    return replica
        return None

    def workspaces(self, run=""):
        return [one for one in (self.disk / "pool/member/machines").iterdir() if run in one.name]

    def processes(self, run="", module=None):
        """Those of the member's machines, even any that have lost their parents."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                machine = Path(process.environ().get("FLASH_MACHINE_FOLDER", ""))
                is_ours = machine.is_relative_to(self._member_dir) and run in machine.name
                if is_ours and is_alive(process) and (module is None or module in process.cmdline()):
                    found.append(process)
        return found

    def _end_member(self):
        self.member.kill()
        self.member.wait()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
