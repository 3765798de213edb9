"""`flash-server` as an operator starts it: a process of its own."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx

from tests.support.harness.command import wait_until
from tests.support.harness.services import free_port

_INHERITED = ("PATH", "PYTHONPATH", "HOME", "OMP_NUM_THREADS")


class Replica:
    def __init__(self, folder, name="replica", **variables):
        """It is started by `with`, or by `start`, and keeps its port over restarts."""
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self._log = folder / f"{name}.log"
        self.variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self.variables |= {"FLASH_DATA_DIR": str(folder), "FLASH_SERVER_PORT": str(port), "HF_HUB_OFFLINE": "1"}
        self.variables |= variables

    def __enter__(self):
        return self.start().wait()

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        return self._log.read_text()

    def start(self, *arguments, program=("-m", "flash.server.main")):
        with self._log.open("a") as log:
            command = [sys.executable, *program, *arguments]
            self.process = subprocess.Popen(command, env=self.variables, stdout=log, stderr=log)
        return self

    def wait(self):
        wait_until(self._is_ready)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self, key):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.Client(base_url=f"{self.url}/v1", headers=headers, trust_env=False, timeout=60)

    def _is_ready(self):
        assert self.process.poll() is None, self.output
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/v1/ready", trust_env=False).is_success
