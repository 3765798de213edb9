"""The images that images/build.sh has built, run by buildah. `make images` does both."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from tests.e2e.test_container_images import KEY, assert_trained, pins_of
from tests.support.fakes.container import Container
from tests.support.fakes.docker_engine import FakeEngine
from tests.support.harness.command import Flash, wait_until, write_rows, write_spec
from tests.support.harness.services import free_port
from tests.support.paths import ROOT

pytestmark = [pytest.mark.images, pytest.mark.timeout(1800)]
BUILDAH = ["buildah", "--root", str(ROOT / ".images/storage"), "--storage-driver", "vfs"]
WORKER_IMAGE = "localhost/flash-worker:latest"


def buildah(*arguments):
    return subprocess.check_output([*BUILDAH, *arguments], text=True).strip()


@contextmanager
def container_of(image):
    name = buildah("from", "--pull-never", image)
    try:
        yield name
    finally:
        buildah("rm", name)


def inside(container, command, variables=(), volumes=()):
    """The command line that runs `command` as the image's user, on this machine's network."""
    options = [*(f"--env={one}" for one in variables), *(f"--volume={one}" for one in volumes)]
    return [*BUILDAH, "run", "--isolation=chroot", *options, container, "--", *command]


class BuildahEngine(FakeEngine):
    """Answers as Docker's engine does, and starts the worker in a real container."""

    def __init__(self, folder, worker):
        super().__init__(folder, {WORKER_IMAGE: {}})
        self._worker = worker
        self.socket.parent.chmod(0o755)  # The plane's user is not root.
        self.socket.chmod(0o666)

    def start(self, name):
        asked = self.created[name]
        self.processes[name] = Container(
            self.folder / name, inside(self._worker, asked["Entrypoint"], asked["Env"]), {}
        )
        return 204, ""


@pytest.fixture(scope="module")
def worker():
    with container_of(WORKER_IMAGE) as name:
        yield name


def test_the_worker_has_the_gpu_locks_versions_and_no_tools_or_server(worker):
    listed = subprocess.check_output(inside(worker, ["python", "-m", "pip", "list", "--format=json"]), text=True)
    installed = {one["name"].lower().replace("_", "-"): one["version"] for one in json.loads(listed)}
    lock = pins_of(ROOT / "requirements/gpu.txt")
    assert {"torch", "vllm", "peft", "nvidia-nccl-cu13"} <= installed.keys()
    assert {name: version for name, version in installed.items() if lock.get(name, version) != version} == {}
    assert installed.keys().isdisjoint({"playwright", "mypy", "ruff", "pytest", "pytest-timeout", "sqlalchemy"})


def test_a_run_goes_from_the_planes_container_through_the_workers_to_an_adapter(worker, tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}, {"input": "c", "output": "d"}])
    spec = write_spec(tmp_path, tiny_model, epochs=2)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with container_of("localhost/flash-plane") as plane, BuildahEngine(tmp_path, worker) as engine:
        settings = {
            "FLASH_API_KEY": KEY,
            "FLASH_PUBLIC_URL": url,
            "FLASH_PROVIDERS": "docker",
            "FLASH_HOST_PROVIDERS": "docker",
            "FLASH_DOCKER_SOCKET": f"/run/engine/{engine.socket.name}",
            "FLASH_WORKER_IMAGE": WORKER_IMAGE,
        }
        variables = [f"{name}={value}" for name, value in settings.items()]
        command = inside(
            plane, ["flash-server", "--port", str(port)], variables, [f"{engine.socket.parent}:/run/engine"]
        )
        server = Container(tmp_path / "plane", command, {})
        try:
            wait_until(lambda: "Flash is serving" in server.output or server.status is not None)
            assert server.status is None, server.output
            flash = Flash(tmp_path / "user", FLASH_API_URL=url, FLASH_API_KEY=KEY)
            assert_trained(flash, flash.train(spec), tmp_path / "adapter")
            wait_until(lambda: not engine.created)
            assert len(engine.processes) == 1
        finally:
            server.kill()
