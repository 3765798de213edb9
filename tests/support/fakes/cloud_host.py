"""Puts a fake cloud on a loopback socket, and runs its machines' commands as real processes.

Give the cloud the `time` module as its clock, and the server `host.settings` and FLASH_WORKER_IMAGE=IMAGE.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil

from flash.providers.cloud_api import KEPT_VARIABLE
from tests.support.paths import ROOT

IMAGE = "registry.invalid/flash-worker:1"
STAND_INS = {
    "docker": 'if [ "$1" = run ]; then shift; printf "%s\\0" "$@" > docker-run; /usr/bin/env -0 > docker-env; fi',
    "nvidia-smi": 'echo "0, GPU-0, 81559, {driver}, Disabled, NVIDIA H100 80GB HBM3"',
    "nvidia-container-runtime-hook": "",
    "systemctl": "",
}


class Host:
    def __init__(self, cloud, folder, driver="580.65.06", **variables):
        """`variables` are laid over each machine's own, as is FLASH_DEVICE=cpu: this computer has no GPU."""
        self.cloud = cloud
        self.folder = folder
        self.variables = {"FLASH_DEVICE": "cpu"} | variables
        self.worker = [sys.executable, "-P", "-m", "flash.worker"]
        """What the image's `flash-worker-start` runs, with the machine's folder."""
        self.processes: dict[str, subprocess.Popen] = {}
        (folder / "bin").mkdir(parents=True)
        for name, script in STAND_INS.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{script.format(driver=driver)}\n")
            (folder / "bin" / name).chmod(0o755)
        cloud.on_start = self._start
        cloud.on_stop = self._stop
        cloud.run_user_data = self._run_user_data
        cloud.boot_seconds = cloud.restart_seconds = cloud.ending_seconds = 0.2
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.cloud = cloud
        self._server.service_actions = self._watch
        self.url = f"http://127.0.0.1:{self._server.server_port}{cloud.base}"
        self.settings = {f"{cloud.name.upper()}_API_KEY": cloud.key, f"FLASH_{cloud.name.upper()}_URL": self.url}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        with self.cloud.lock:
            for machine in self.cloud.machines:
                self._stop(machine)

    def provider(self):
        return self.cloud.provider_class(self.cloud.key, self.url, None, self.cloud.clock.time, self.cloud.clock.sleep)

    def home(self, machine):
        home = self.folder / machine.id
        home.mkdir(exist_ok=True)
        return home

    def kept_folder(self, machine):
        return self.home(machine) / "kept"

    def output(self, machine):
        return (self.home(machine) / "output").read_text()

    def _run_user_data(self, machine):
        """Only the stand-ins are on its PATH, so it can reach neither a real docker nor a package manager."""
        home = self.home(machine)
        script = machine.request["user_data"]
        assert script.startswith("#!/bin/bash\n")
        (home / "user-data").write_text(script, encoding="utf-8")
        only = {"PATH": str(self.folder / "bin"), "HOME": str(home)}
        subprocess.run([shutil.which("bash"), "user-data"], cwd=home, env=only, check=True, stdin=subprocess.DEVNULL)
        arguments, exported = (
            (home / name).read_bytes().decode().split("\0")[:-1] for name in ("docker-run", "docker-env")
        )
        return arguments, dict(line.split("=", 1) for line in exported)

    def confined(self, machine, command):
        """The command as it is run. Here a machine shares this computer's network."""
        return command

    def _start(self, machine):
        home = self.home(machine)
        command = machine.command
        variables = machine.variables | self.variables
        if KEPT_VARIABLE in variables:
            variables[KEPT_VARIABLE] = str(self.kept_folder(machine))
        if machine.volume_usd and "EXITED" in dict(machine.history).values():  # It has only its volume left.
            shutil.rmtree(home / "attempt", ignore_errors=True)
        if (machine.image, command) == (IMAGE, ["flash-worker-start"]):
            (home / "attempt").mkdir(exist_ok=True)
            command = [*self.worker, str(home / "attempt")]
        image = {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "HOME": str(home),
            "OMP_NUM_THREADS": "1",
        }
        with (home / "output").open("ab") as output:
            self.processes[machine.id] = subprocess.Popen(
                self.confined(machine, command),
                env=image | variables,
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _stop(self, machine):
        if process := self.processes.pop(machine.id, None):
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                    child.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _watch(self):
        with self.cloud.lock:
            for machine in self.cloud.alive():
                if machine.id in self.processes and self.processes[machine.id].poll() is not None:
                    self._stop(machine)
                    self.cloud.worker_exited(machine)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = httpx.Request(self.command, f"http://cloud{self.path}", headers=self.headers.items(), content=content)
        # With no reply, the connection just closes. A worker that has ended its machine is not there to hear one.
        with contextlib.suppress(httpx.TransportError, ConnectionError):
            response = self.server.cloud.handle(request)
            self.send_response(response.status_code)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.content)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
