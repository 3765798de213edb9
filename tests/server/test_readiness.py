"""Nothing is rented for a worker that could not reach the server or get its model."""

import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest
from huggingface_hub import constants

from flash.client.client import Client
from flash.common.settings import Settings
from flash.core.errors import InputError
from flash.core.wire import Submission
from flash.spec.validation import parse_spec
from tests.support.fakes.cloud_host import IMAGE, Host
from tests.support.fakes.runpod import FakeRunPod
from tests.support.harness.command import Flash, wait_until
from tests.support.harness.control_plane import SPEC, Machines, World, cloud, tar_gz
from tests.support.harness.replica import Replica

MODEL = "Qwen/Qwen3-0.6B"
TOKEN = "hf_theUsersOwnToken"
PUBLIC = "https://plane.example.com"


def world_with(folder, answer, public_url=PUBLIC, **options):
    """`answer` stands for the whole internet."""
    provider = cloud()
    provider.url = "https://cloud.example.com"
    transport = httpx.MockTransport(lambda request: answer(request) or world._answer(request))
    world = World(
        folder, provider, Machines(), settings=Settings(public_url=public_url), transport=transport, **options
    )
    return world


def refuse(request):
    raise httpx.ConnectError("refused")


@pytest.mark.parametrize(
    ("url", "answer", "cause"),
    [
        ("http://localhost:8080", refuse, "is a loopback address"),
        ("http://192.168.1.4", refuse, "is a private address"),
        ("http://[fd00::1]:80", refuse, "is a private address"),
        (PUBLIC, refuse, "does not answer (refused)"),
        (PUBLIC, lambda request: httpx.Response(200, json={"plane": "another"}), "is not this server"),
        (PUBLIC, lambda request: httpx.Response(200, html="<h1>Log in</h1>"), "is not this server"),
    ],
)
def test_a_url_that_does_not_lead_to_this_server_is_refused_for_a_cloud(tmp_path, url, answer, cause):
    world = world_with(tmp_path, answer, url)
    refusal = world.submit(model=MODEL, gpu={"provider": "runpod"})
    assert refusal.status_code == 422 and cause in refusal.json()["detail"]
    assert world.start(provider="local")


def test_of_the_default_providers_those_that_cannot_serve_are_left_out(tmp_path):
    world = world_with(tmp_path, refuse, "http://localhost:8080")
    run = world.start()
    assert "runpod is left out: workers could not reach" in world.get(run, "/logs")["logs"]
    world.plane.providers["local"].stock = []
    assert "is a loopback address" in world.submit(model=MODEL).json()["detail"]


def test_the_url_is_tried_again_before_renting(tmp_path):
    outages = []
    world = world_with(tmp_path, lambda request: outages and httpx.Response(502))
    run = world.start(provider="runpod")
    outages.append("the tunnel is down")
    world.wait(5)
    assert ("is not this server" in world.get(run)["waiting"], world.machines.orders) == (True, [])
    outages.clear()
    world.wait(15, every=5)
    assert world.machines.orders[0].variables["FLASH_API_URL"] == PUBLIC


def test_a_gated_teacher_needs_a_token_and_a_folder_cannot_be_seen(tmp_path, monkeypatch):
    def hub(request):
        if "Qwen3-8B" in request.url.path and request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return httpx.Response(401)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    world = world_with(tmp_path, hub, default_providers=["runpod"], hf_token="hf_thePlanesOwn")
    spec = SPEC | {"model": MODEL, "algorithm": "opd", "train": {"teacher_model": "Qwen/Qwen3-8B"}}
    body = Submission(spec=spec, package=world.package).model_dump()
    assert "train.teacher_model: the hub does not give" in world.user.post("/runs", json=body).json()["detail"]
    assert "cannot see the folder /models/mine" in world.submit(model="/models/mine").json()["detail"]
    assert TOKEN not in world.user.post("/runs", json=body | {"hf_token": TOKEN}).text
    assert world.worker().get("/worker/assignment").json()["hf_token"] == TOKEN
    world.machines.up.clear()
    world.start()
    world.wait(3)
    assert world.worker().get("/worker/assignment").json()["hf_token"] == "hf_thePlanesOwn"


def test_nothing_is_rented_once_the_hub_refuses_a_runs_token(tmp_path, monkeypatch):
    refusals = []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    world = world_with(tmp_path, lambda request: refusals[0] if refusals and request.method == "HEAD" else None)
    run = world.start(provider="runpod")
    refusals.append(httpx.Response(401))
    world.wait(3)
    assert (world.get(run)["reason"], world.machines.orders) == ("no_machine", [])
    assert "set HF_TOKEN" in world.get(run)["message"]
    refusals.clear()
    world.user.post(f"/runs/{run}/resume")
    world.wait(3)
    assert len(world.machines.orders) == 1


class GatedHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path.startswith("/open/") else 401)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def shared_plane(folder, **variables):
    hub = HTTPServer(("127.0.0.1", 0), GatedHub)
    threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
    variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / "hub")}
    try:
        with Replica(folder, HF_HUB_OFFLINE="0", **variables) as server:
            yield server
    finally:
        hub.shutdown()


def test_on_a_shared_server_the_users_token_reaches_the_trainer_alone(tmp_path, monkeypatch):
    code = "import os\nprint('sees it:', 'HF_TOKEN' in os.environ)\n"
    code += "class One:\n    dataset = [{'input': 'a', 'output': 'b'}]\ndef load_environment():\n    return One()\n"
    package = tmp_path / "package"
    package.write_bytes(tar_gz({"code/environment.py": code.encode()}))
    spec = {"model": MODEL, "environment": {"id": "/gone/environment.py"}, "gpu": {"provider": "runpod"}}
    fake = FakeRunPod(time)
    with (
        Host(fake, tmp_path / "host", HF_HUB_OFFLINE="1") as host,
        shared_plane(tmp_path, FLASH_API_KEY="key", FLASH_WORKER_IMAGE=IMAGE, **host.settings) as server,
    ):
        assert "Default providers: runpod, pool" in server.output
        client = Client(server.url, "key")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        with pytest.raises(InputError, match="the hub does not give"):
            client.submit(parse_spec(spec), package)
        # The trainer will quote this name, which shows that the token is masked.
        run = client.submit(parse_spec(spec | {"model": f"open/{TOKEN}"}), package).id
        (worker,) = wait_until(lambda: list(host.processes.values()))
        children = partial(psutil.Process(worker.pid).children, recursive=True)
        (trainer,) = wait_until(lambda: [child for child in children() if "flash.train" in child.cmdline()])
        assert trainer.environ()["HF_TOKEN"] == TOKEN
        wait_until(lambda: client.run(run).state.ended and not fake.alive())
        log = "\n".join(line.text for line in client.log(run)[0])
        assert "sees it: False" in log and "open/***" in log and TOKEN not in log
    (assignment,) = (tmp_path / "host").rglob("assignment.json")
    assert "hf_token" not in assignment.read_text() and TOKEN not in repr(fake.machines[0].request)


@pytest.mark.slow
def test_the_embedded_server_takes_its_tunnels_name_and_does_not_forget_paid_machines(tmp_path):
    fake = FakeRunPod(time)
    fake.inject("stuck")
    with Host(fake, tmp_path / "host") as host, Flash(tmp_path / "data", FLASH_PUBLIC_URL=PUBLIC) as flash:
        plane = flash.json("server", "start")
        health = [httpx.get(f"{plane['url']}/v1/health", headers={"Host": name}) for name in (PUBLIC[8:], "other.com")]
        assert [response.status_code for response in health] == [200, 400]

        flash.variables |= host.settings | {"FLASH_PUBLIC_URL": plane["url"], "FLASH_IDLE_SECONDS": "9"}
        client = Client(flash.json("server", "start")["url"], plane["api_key"])
        package = tmp_path / "package"
        package.write_bytes(tar_gz({"train/rows.csv": b"input,output"}))
        run = client.submit(parse_spec(SPEC | {"model": "/gone", "gpu": {"provider": "runpod"}}), package).id
        wait_until(lambda: fake.alive() and fake.calls["list"] >= 3)  # Long after it would have been idle.
        key = flash.variables.pop("RUNPOD_API_KEY")
        assert "this shell lacks RUNPOD_API_KEY" in flash("server", "start", code=1).stderr
        flash.variables["RUNPOD_API_KEY"] = "an-old-key"
        assert "this shell has another RUNPOD_API_KEY" in flash("server", "start", code=1).stderr
        del flash.variables["RUNPOD_API_KEY"]
        assert f"flash runs cancel {run}" in flash("server", "stop").stderr
        wait_until(lambda: "RUNPOD_API_KEY is not set" in flash("runs", "list").stderr)  # As after a reboot.
        assert "1 open machine there cannot be watched" in " ".join(flash("doctor", code=1).stdout.split())
        flash.variables["RUNPOD_API_KEY"] = key
        flash("runs", "cancel", run)
        wait_until(lambda: not fake.alive())
