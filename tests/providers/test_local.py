"""The `local` provider, with real worker processes and a stand-in for the driver."""

import os
import socket
import subprocess

import psutil
import pytest

from flash.common.settings import Settings
from flash.core.machines import COUNTS, CPU
from flash.providers.base import LaunchRequest, NoCapacityError, OfferQuery
from flash.providers.local import LocalProvider
from tests.providers.contract import Contract, Harness
from tests.providers.processes import is_alive, kill_workers, variables_of, workers_under
from tests.support.fakes.nvidia_smi import H100, RTX, uuid, write_nvidia_smi
from tests.support.harness.command import wait_until

# As torchrun does it: a rank in a session of its own. That has a child with none of its variables.
WORKER_WITH_RANKS = """
import subprocess, sys, time
subprocess.Popen(["sh", "-c", "(cd / && env -i sleep 600 & echo $! > orphan); echo $$ > rank; exec sleep 600"],
                 start_new_session=True)
time.sleep(600)
"""


class LocalHarness(Harness):
    def __init__(self, folder, plane_url):
        self.folder = folder
        self._plane_url = plane_url
        self._rivals = 0

    def provider(self, **settings):
        return LocalProvider.configure(Settings(data_dir=self.folder, **settings))

    def existing(self):
        return set(workers_under(self.folder))

    def make_foreign(self, name):
        self.start(self.provider(), name, CPU)

    def variables(self, name):
        return variables_of(self.folder, name)

    def kill(self, name):
        workers_under(self.folder)[name].kill()

    def take(self, offer):
        while offer in self.provider().offers(OfferQuery(COUNTS)):
            self._rivals += 1
            self.start(self.provider(), f"rival-{self._rivals}", offer.gpu)

    def start(self, provider, name, gpu, count=1):
        """Returns the GPUs that its worker sees."""
        (offer,) = [offer for offer in provider.offers(OfferQuery([count])) if offer.gpu == gpu]
        variables = {"FLASH_API_URL": self._plane_url, "FLASH_WORKER_TOKEN": "token"}
        provider.launch(LaunchRequest(name, offer, 0, variables, self.image, self.command))
        return wait_until(lambda: self.variables(name)).get("CUDA_VISIBLE_DEVICES")


@pytest.fixture
def harness(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "FLASH_LOCAL_RUNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", write_nvidia_smi(tmp_path, RTX, H100, RTX, RTX))
    with socket.socket() as plane:  # Held but not listening: a worker keeps trying it, and so stays alive.
        plane.bind(("127.0.0.1", 0))
        yield LocalHarness(tmp_path, f"http://127.0.0.1:{plane.getsockname()[1]}")
    kill_workers(tmp_path)


def free(provider):
    return {(offer.gpu, offer.count) for offer in provider.offers(OfferQuery(COUNTS)) if offer.available}


def end_all(provider):
    for machine in provider.machines():
        provider.terminate(machine)
    assert provider.machines() == []


class TestLocal(Contract):
    pass


def test_gpus_are_handed_out_across_a_restart_and_come_back(harness):
    assert harness.start(harness.provider(), "first", "RTX 4090", 2) == f"{uuid(0)},{uuid(2)}"
    provider = harness.provider()
    assert harness.start(provider, "second", "RTX 4090") == uuid(3)
    assert free(provider) == {("H100 SXM", 1), (CPU, 1)}
    with pytest.raises(NoCapacityError):
        harness.start(provider, "third", "RTX 4090")
    provider.terminate(provider.machines()[0])
    assert ("RTX 4090", 2) in free(provider)


def test_cpu_runs_queue_by_local_runs_and_hold_no_gpu(harness):
    provider = harness.provider(local_runs=2)
    for name in ("first", "second"):
        assert (CPU, 1) in free(provider)
        harness.start(provider, name, CPU)
    assert harness.variables("first")["FLASH_DEVICE"] == "cpu"
    assert free(provider) == {("RTX 4090", 1), ("RTX 4090", 2), ("H100 SXM", 1)}


@pytest.mark.parametrize(("visible", "runs", "given"), [("0", 2, [0, 0]), ("0,2", 3, [0, 2, 0]), ("0,2", 1, [0])])
def test_local_runs_shares_gpus_and_is_a_limit(harness, monkeypatch, visible, runs, given):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    provider = harness.provider(local_runs=runs)
    assert [harness.start(provider, f"run-{n}", "RTX 4090") for n in range(runs)] == list(map(uuid, given))
    assert free(provider) == {(CPU, 1)}


def test_no_key_reaches_a_worker(harness, monkeypatch):
    keys = ("FLASH_API_KEY", "FREESOLO_API_KEY", "RUNPOD_API_KEY", "LAMBDA_API_KEY", "VAST_API_KEY", "KUBECONFIG")
    for name in (*keys, "FLASH_DATABASE_URL", "HF_TOKEN"):
        monkeypatch.setenv(name, "precious")
    harness.start(harness.provider(), "run", CPU)
    assert [name for name, value in harness.variables("run").items() if value == "precious"] == ["HF_TOKEN"]


@pytest.mark.parametrize("worker_dies_first", [False, True])
def test_ranks_in_sessions_of_their_own_hold_their_gpu_and_are_ended(harness, monkeypatch, worker_dies_first):
    package = harness.folder / "stand-in" / "flash"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "worker.py").write_text(WORKER_WITH_RANKS)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    harness.start(harness.provider(), "run", "H100 SXM")
    folder = harness.folder / "machines" / "run"
    wait_until(lambda: (folder / "rank").exists() and (folder / "rank").read_text())
    ranks = [psutil.Process(int((folder / name).read_text())) for name in ("rank", "orphan")]
    visitor = subprocess.Popen(["sleep", "600"], cwd=folder, start_new_session=True)
    try:
        provider = harness.provider()
        if worker_dies_first:
            harness.kill("run")
            wait_until(lambda: provider.machines()[0].state == "failed")
        assert ("H100 SXM", 1) not in free(provider)
        end_all(provider)
        assert not any(map(is_alive, ranks)) and not folder.exists()
        assert visitor.poll() is None
    finally:
        visitor.kill()


def test_after_a_reboot_a_stranger_with_the_workers_id_is_spared(harness):
    folder = harness.folder / "machines" / "old"
    folder.mkdir(parents=True)
    stranger = subprocess.Popen(["sleep", "600"], cwd=os.sep, start_new_session=True)
    try:
        (folder / "pid").write_text(str(stranger.pid))
        provider = harness.provider()
        assert [machine.state for machine in provider.machines()] == ["failed"]
        assert harness.start(provider, "new", "RTX 4090") == uuid(0)
        end_all(provider)
        assert stranger.poll() is None
    finally:
        stranger.kill()
