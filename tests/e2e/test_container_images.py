"""The images' scripts, in a clean environment, from the CLI to an adapter. `make images` tests the built images."""

import json
import os
import re
import subprocess
import sys
import threading
import time
import tomllib
import venv
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from safetensors import safe_open

from flash.common.settings import Settings
from flash.core.ids import file_digest
from flash.providers.base import LaunchRequest, OfferQuery
from flash.providers.boot import VLLM_IMAGE, boot
from tests.providers.cluster import JOBS, NAMESPACE, PODS, ROOT, SECRETS, control_plane
from tests.support.fakes.cloud_host import Host
from tests.support.fakes.container import SYSTEM_PATH, Container
from tests.support.fakes.docker_engine import FakeEngine
from tests.support.fakes.kubelet import Kubelet
from tests.support.fakes.nvidia_smi import write_nvidia_smi
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.command import Flash, wait_until, write_rows, write_spec
from tests.support.harness.services import free_port, program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the images' scripts are for Linux")
SCRIPTS = ROOT / "flash/worker/image"
BOOTSTRAP = boot(Settings(worker_image=None)).command
KEY = "the-key-of-this-plane"


def pins_of(path):
    return dict(re.findall(r"^([\w.-]+)==(\S+)", path.read_text(), re.MULTILINE))


def image_with(prefix, **more):
    """An image's variables. Of this machine's own, only those are kept by which pip finds its packages."""
    kept = {name: value for name, value in os.environ.items() if re.search(r"(?i)^(PIP|SSL)_|_CA_BUNDLE|_PROXY", name)}
    pip = {"XDG_CONFIG_HOME": os.environ.get("XDG_CONFIG_HOME", str(Path.home() / ".config")), "PIP_COMPILE": "0"}
    return kept | pip | {"PATH": f"{prefix}/bin:{SYSTEM_PATH}", "OMP_NUM_THREADS": "1"} | more


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    venv.create(folder, with_pip=True, symlinks=True)
    return folder


@pytest.fixture(scope="module")
def worker_image(bare_python, tmp_path_factory):
    """What Dockerfile.worker installs, on the CPU lock."""
    prefix = tmp_path_factory.mktemp("image") / "flash"
    command = ["sh", SCRIPTS / "install.sh", prefix, ROOT / "requirements/cpu.txt", ROOT]
    build = Container(prefix.parent / "home", command, image_with(bare_python, FLASH_DEVICE="cpu"))
    assert build.wait() == 0, build.output[-3000:]
    return prefix


@contextmanager
def shared_plane(folder, **settings):
    """`flash-server`, and the command pointed at it."""
    port = free_port()
    own = {"FLASH_API_KEY": KEY, "FLASH_PUBLIC_URL": f"http://127.0.0.1:{port}", "PYTHONPATH": str(ROOT)}
    own["FLASH_HOST_PROVIDERS"] = "docker"
    command = [sys.executable, "-c", "from flash.server.main import main; main()", "--port", str(port)]
    server = Container(folder / "plane", command, own | {"PATH": write_nvidia_smi(folder)} | settings)
    try:
        wait_until(lambda: "Flash is serving" in server.output or server.status is not None)
        assert server.status is None, server.output
        yield Flash(folder / "user", FLASH_API_URL=f"http://127.0.0.1:{port}", FLASH_API_KEY=KEY)
    finally:
        server.kill()


@pytest.fixture
def spec(tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}, {"input": "c", "output": "d"}])
    return write_spec(tmp_path, tiny_model, epochs=2)


def assert_trained(flash, run, folder):
    assert run["state"] == "done"
    with safe_open(flash.export(run["id"], folder) / "adapter_model.safetensors", "numpy") as adapter:
        assert any(adapter.get_tensor(name).any() for name in adapter.keys() if "lora_B" in name)  # noqa: SIM118


@pytest.mark.slow
def test_the_worker_image_trains_as_a_kubernetes_job(worker_image, spec, tiny_model, tmp_path):
    pytest.importorskip("kubernetes", reason="needs the kubernetes extra, which the CPU lock has")
    with control_plane(tmp_path) as cluster, Kubelet(cluster, tmp_path, {"own:1": image_with(worker_image)}) as kubelet:
        kubelet.add_node("cpu")
        storage = {"accessModes": ["ReadOnlyMany"]}
        volume = storage | {"capacity": {"storage": "1G"}, "hostPath": {"path": str(tiny_model)}}
        claim = storage | {"resources": {"requests": {"storage": "1G"}}}
        cluster("POST", "/api/v1/persistentvolumes", {"metadata": {"name": "models"}, "spec": volume})
        claims = f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims"
        cluster("POST", claims, {"metadata": {"name": "models"}, "spec": claim})
        own = {"NAMESPACE": NAMESPACE, "CPU_RUNS": "1", "MODELS": str(tiny_model), "MODELS_CLAIM": "models"}
        settings = {f"FLASH_KUBERNETES_{name}": value for name, value in own.items()}
        settings |= {"KUBECONFIG": str(cluster.kubeconfig_of("flash-plane")), "FLASH_WORKER_IMAGE": "own:1"}
        with shared_plane(tmp_path, **settings) as flash:
            assert_trained(flash, flash.train(spec, gpu__providers='["kubernetes"]'), tmp_path / "adapter")
            assert len(kubelet.containers) == 1
            wait_until(lambda: not any(map(cluster.named, (JOBS, PODS, SECRETS))))


@pytest.mark.slow
def test_without_an_image_a_container_installs_the_planes_build_and_trains(worker_image, spec, tiny_model, tmp_path):
    """The CPU lock stands in for vLLM's image: it has a torch, and other versions of many libraries."""
    before = {path.name for path in worker_image.glob("lib/*/site-packages/*.dist-info")}
    with FakeEngine(tmp_path, registry={VLLM_IMAGE: image_with(worker_image)}) as engine:
        settings = {"FLASH_DOCKER_SOCKET": str(engine.socket), "FLASH_DOCKER_MODELS": str(tiny_model)}
        with shared_plane(tmp_path, **settings) as flash:
            assert_trained(flash, flash.train(spec, gpu__providers='["docker"]'), tmp_path / "adapter")
            wait_until(lambda: not engine.created)
            ((name, _),) = engine.processes.items()
            prefix = tmp_path / name / ".flash/boot"

            # As RunPod does with a command that has finished. It could not install anything again.
            variables = {"FLASH_API_URL": flash.variables["FLASH_API_URL"], "FLASH_WORKER_TOKEN": "spent"}
            again = Container(tmp_path / name, BOOTSTRAP, image_with(worker_image, PIP_NO_INDEX="1", **variables))
            assert again.wait() == 1 and "flash worker: this token belongs to no attempt" in again.output
    where = "import importlib.util as u; print(*(u.find_spec(name).origin for name in ('flash', 'numpy', 'torch')))"
    found = subprocess.check_output([prefix / "bin/python", "-I", "-c", where], text=True).split()
    assert [Path(file).is_relative_to(prefix) for file in found] == [True, True, False]
    assert {path.name for path in worker_image.glob("lib/*/site-packages/*.dist-info")} == before
    assert (Path(found[0]).parent / "plan/data/gpus.toml").is_file()


@pytest.mark.slow
def test_a_failed_installation_is_reported_and_its_machine_ended(bare_python, spec, tiny_model, tmp_path):
    with FakeEngine(tmp_path, {VLLM_IMAGE: image_with(bare_python, PIP_NO_INDEX="1")}) as engine:
        settings = {"FLASH_DOCKER_SOCKET": str(engine.socket), "FLASH_DOCKER_MODELS": str(tiny_model)}
        with shared_plane(tmp_path, **settings) as flash:
            run = flash.train(spec, code=1, gpu__providers='["docker"]')
            assert (run["state"], run["reason"]) == ("failed", "launch_failed")
            assert "could not be installed" in run["message"] and "No matching distribution" in run["message"]
            wait_until(lambda: not engine.created)


def test_a_model_folder_that_is_not_mounted_is_uploaded(spec, tiny_model, tmp_path):
    with FakeEngine(tmp_path) as engine:
        settings = {"FLASH_DOCKER_SOCKET": str(engine.socket), "FLASH_DOCKER_MODELS": str(tmp_path / "models")}
        with shared_plane(tmp_path, FLASH_PROVIDERS="docker", **settings) as flash:
            flash.train(spec, "--background")
    assert list(tmp_path.glob(f"plane/**/{file_digest(tiny_model / 'model.safetensors')}"))


@contextmanager
def scripted_plane(*statuses):
    """Answers with each status in turn, and gives its URL and the requests. None drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((self.path, self.headers["Authorization"], json.loads(body or "null")))
            if status := statuses[len(requests) - 1]:
                self.send_response(status)
                self.end_headers()

        do_POST = do_GET

    requests = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_the_bootstrap_waits_for_a_plane_that_is_away(bare_python, tmp_path):
    with scripted_plane(None, 502, 200, 200) as (url, requests):
        variables = image_with(bare_python, FLASH_API_URL=f"{url}/", FLASH_WORKER_TOKEN="hunter2")
        container = Container(tmp_path, BOOTSTRAP, variables)
        assert container.wait() == 1
    assert [path for path, *_ in requests] == ["/v1/worker/build"] * 3 + ["/v1/worker/reports"]
    assert {header for _, header, _ in requests} == {"Bearer hunter2"} and "hunter2" not in container.output
    assert "502" in container.output and "BadZipFile" in requests[-1][2]["events"][0]["message"]


@pytest.mark.parametrize("fake", [FakeRunPod, FakeVast])
def test_a_rented_machine_whose_boot_is_refused_ends_itself(fake, tmp_path):
    with scripted_plane(401) as (url, _), Host(cloud := fake(time), tmp_path) as host:
        provider = host.provider()
        variables = {"FLASH_API_URL": url, "FLASH_WORKER_TOKEN": "a-spent-token"}
        provider.launch(
            LaunchRequest("flash-1", provider.offers(OfferQuery([1], 40))[0], 40, variables, VLLM_IMAGE, BOOTSTRAP)
        )
        wait_until(lambda: not cloud.alive())
        assert cloud.calls["terminate"] == 1 and cloud.named("flash-1").starts == 1


@pytest.mark.parametrize("fake", [FakeRunPod, FakeVast])
def test_a_parked_machine_whose_second_boot_fails_stops_again(fake, tmp_path):
    with scripted_plane(409) as (url, requests), Host(cloud := fake(time), tmp_path) as host:
        provider = host.provider()
        variables = {"FLASH_API_URL": url, "FLASH_WORKER_TOKEN": "a-token"}
        offer = provider.offers(OfferQuery([1], 40))[0]
        (tmp_path / cloud.new_id() / "kept/parked").mkdir(parents=True)
        (tmp_path / cloud.new_id() / "kept/parked/token").write_text("a-later-token")
        provider.launch(LaunchRequest("flash-1", offer, 40, variables, VLLM_IMAGE, BOOTSTRAP))
        wait_until(lambda: cloud.calls["stop"])
        assert [one.is_stopped for one in provider.machines()] == [True]
        assert [header for _, header, _ in requests] == ["Bearer a-later-token"]


def test_the_bootstrap_is_short_and_an_image_replaces_it():
    assert len(json.dumps(BOOTSTRAP)) < 3900  # Vast takes 4,096 characters, and the sshd's start adds under 100.
    own = boot(Settings(worker_image="own:1"))
    assert (own.image, own.command) == ("own:1", ["flash-worker-start"])


def test_the_bootstraps_pins_follow_the_gpu_lock():
    """If this fails, run `make lock`."""
    pins = pins_of(SCRIPTS / "pins.txt")
    lock = pins_of(ROOT / "requirements/gpu.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    server_only = re.findall(r"^[\w-]+", (ROOT / "requirements/server-only.txt").read_text(), re.MULTILINE)
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["gpu"])
    assert {canonicalize_name(one.name) for one in wanted} - pins.keys() == {"torch", "vllm", *server_only}
    assert pins.keys().isdisjoint({"playwright", "mypy", "ruff", "pytest", "pytest-timeout"})
    assert pins.items() <= lock.items() and VLLM_IMAGE.endswith(f":v{lock['vllm']}")
    assert not [name for name in pins if name.startswith(("nvidia", "cuda", "triton", "torch"))]


def test_hadolint_passes():
    command = [
        Path(sys.executable).with_name("hadolint"),
        "--failure-threshold=style",
        "Dockerfile",
        "Dockerfile.worker",
    ]
    linted = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert linted.returncode == 0, linted.stdout


def test_the_compose_file_takes_its_settings_from_the_env_file(tmp_path):
    def config(settings):
        (tmp_path / ".env").write_text(settings)
        command = [program("docker-compose"), "config", "--format=json"]  # It reads files and calls no engine.
        return subprocess.run(
            command, cwd=tmp_path, env={"HOME": tmp_path}, capture_output=True, text=True, check=False
        )

    (tmp_path / "compose.yaml").write_text((ROOT / "compose.yaml").read_text())
    assert "FLASH_PUBLIC_URL" in config("FLASH_API_KEY=a").stderr
    given = {"FLASH_API_KEY": "a", "FLASH_PUBLIC_URL": "https://plane.invalid", "VAST_API_KEY": "b", "HF_TOKEN": "c"}
    shown = config("".join(f"{name}={value}\n" for name, value in given.items()))
    assert given.items() <= json.loads(shown.stdout)["services"]["plane"]["environment"].items()
