"""A real worker on a machine that serves one run after another. The trainer is a script that leaves things behind."""

import json
import os
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from tests.providers.processes import is_alive
from tests.support.harness.command import wait_until
from tests.support.harness.control_plane import World, cloud, tar_gz
from tests.support.harness.faulty_server import FaultyServer
from tests.support.paths import ROOT
from tests.worker.test_worker import lines

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="rented machines run Linux")
TRAINER = """
import json, os, pathlib, subprocess, sys

if "flash.train" in sys.orig_argv:
    root, home = pathlib.Path(sys.orig_argv[-2]), pathlib.Path.home()
    model = json.loads((root / "assignment.json").read_text())["spec"]["model"].replace("/", "--")
    hub, secrets = home / ".cache/huggingface/hub", root / "secrets.json"
    places = [root, home, home / ".cache/huggingface", pathlib.Path(os.environ["TMPDIR"])]
    seen = {"left": sum((place / "left").exists() for place in places), "weights": sorted(os.listdir(hub))}
    seen |= {"secrets": secrets.exists(), "token": "HF_TOKEN" in os.environ, "image": (home / ".config/pip").exists()}
    for place in places:
        (place / "left").write_text("")
    (hub / model).mkdir(exist_ok=True)
    # It leaves its session, its parent and its variables.
    daemon = ["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"]
    seen["daemon"] = int(subprocess.check_output(daemon, env={"PATH": os.defpath}, start_new_session=True))
    with open(int(sys.orig_argv[-1]), "w") as events:
        print(json.dumps({"kind": "log", "text": json.dumps(seen)}), file=events)
        print(json.dumps({"kind": "ended", "reason": "completed"}), file=events)
    os._exit(0)
"""


def test_the_next_run_finds_the_weights_and_nothing_else(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(TRAINER)
    for folder in ("home/.config/pip", "home/.cache/huggingface/hub/baked", "home/.flash/attempt"):
        (tmp_path / folder).mkdir(parents=True)
    world = World(tmp_path, cloud())
    daemons = []
    spec = {"model": "Qwen/Qwen3-1.7B", "gpu": {"keep_seconds": 600}}
    spec["environment"] = {"id": "/code/environment.py", "secrets": ["JUDGE_KEY"]}
    body = {"spec": spec, "package": world.upload(tar_gz({"code/environment.py": b""})), "hf_token": "hf_first"}
    first = world.user.post("/runs", json=body | {"runtime_secrets": {"JUDGE_KEY": "hunter2-and-more"}}).json()["id"]

    def seen(run):
        world.wait(10, every=5)
        wait_until(lambda: world.tick() or world.get(run)["ended_at"] or len(world.machines.orders) > 1)
        (found,) = [json.loads(line) for line in lines(world, run) if line.startswith("{")]
        with suppress(psutil.NoSuchProcess):
            daemons.append(psutil.Process(found.pop("daemon")))
        wait_until(lambda: not (tmp_path / "home/.flash/attempt/own").exists())
        assert not any(map(is_alive, daemons))
        return found

    def submit(model, **gpu):
        return world.submit(model=model, gpu=gpu).json()["id"]

    with closing(FaultyServer(world)) as served:
        world.worker()
        (order,) = world.machines.orders
        variables = {"FLASH_API_URL": served.url, "FLASH_DEVICE": "cpu", "FLASH_RENTED_FROM": "lambda"}
        variables |= {
            "HOME": str(tmp_path / "home"),
            "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}",
        }
        command = [sys.executable, "-P", "-m", "flash.worker", tmp_path / "home/.flash/attempt"]
        worker = subprocess.Popen(command, env={**order.variables, **variables})
        try:
            fresh = {"left": 0, "secrets": False, "token": False, "image": True}
            assert seen(first).items() >= (fresh | {"secrets": True, "token": True, "weights": ["baked"]}).items()
            again = seen(submit("Qwen/Qwen3-1.7B", keep_seconds=600))
            assert again.items() >= (fresh | {"weights": ["Qwen--Qwen3-1.7B", "baked"]}).items()
            assert seen(submit("Qwen/Qwen3-0.6B")).items() >= (fresh | {"weights": ["baked"]}).items()
            assert worker.wait(60) == 0 and len(world.machines.orders) == 1
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(worker.pid).children(recursive=True), worker]:
                    process.kill()
