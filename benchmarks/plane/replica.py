"""The server of `flash-server` in a process of its own, with a cloud on paper that lists the stored machines."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
from sqlalchemy import select

from flash.common.embedded_server import ServerFiles
from flash.common.settings import Settings
from flash.core.machines import Offer
from flash.providers.base import LaunchRequest, Machine, NoCapacityError, OfferQuery, Provider
from flash.server.control_plane import ControlPlane
from flash.server.db.tables.runs import OPEN, MachineRow
from flash.server.http_server import HttpServer, run_plane
from flash.server.startup.open_plane import open_plane


class PaperCloud(Provider):
    name = "runpod"

    def __init__(self, plane: ControlPlane) -> None:
        with plane.reads.begin() as session:
            rows = session.execute(select(MachineRow.name, MachineRow.hourly_usd).where(OPEN))
            self._machines = {name: Machine(name, name, "running", rate) for name, rate in rows}

    def offers(self, query: OfferQuery) -> list[Offer]:
        return []

    def launch(self, request: LaunchRequest) -> None:
        raise NoCapacityError("this cloud is on paper")

    def machines(self) -> list[Machine]:
        return list(self._machines.values())

    def terminate(self, machine: Machine) -> None:
        self._machines.pop(machine.name, None)


def open_in(folder: Path) -> ControlPlane:
    return open_plane(Settings(data_dir=folder), "", "", shared=True)


@contextmanager
def replica(folder: Path) -> Iterator[tuple[int, psutil.Process]]:
    """Its port and its process."""
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener, (folder / "server.log").open("a") as log:
        command = [sys.executable, "-m", __name__, str(listener.fileno())]
        port = listener.getsockname()[1]
        variables = os.environ | {"FLASH_DATA_DIR": str(folder)}
        with subprocess.Popen(command, env=variables, pass_fds=[listener.fileno()], stderr=log) as server:
            try:
                while not _is_ready(port):
                    assert server.poll() is None, (folder / "server.log").read_text()
                    time.sleep(0.1)
                yield port, psutil.Process(server.pid)
            finally:
                server.terminate()


def _is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/v1/ready", trust_env=False, timeout=1).is_success
    return False


def _serve(settings: Settings, _: ServerFiles) -> None:
    plane = open_plane(settings, "", "", shared=True)
    plane = replace(plane, providers={"runpod": PaperCloud(plane), "pool": plane.providers["pool"]})
    HttpServer(plane).serve_on(socket.socket(fileno=int(sys.argv[1])))


if __name__ == "__main__":
    run_plane(_serve, shared=True)
