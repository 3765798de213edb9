"""The `docker` provider, against a stand-in for the engine."""

import os
from dataclasses import replace

import pytest

from flash.common.settings import Settings
from flash.core.machines import COUNTS, CPU
from flash.providers.base import DeclinedError, NoCapacityError, NotConfiguredError, OfferQuery, ProviderError
from flash.providers.docker import DockerProvider
from tests.providers.contract import Contract, Harness
from tests.support.fakes.docker_engine import FakeEngine
from tests.support.fakes.nvidia_smi import H100, uuid, write_nvidia_smi


class DockerHarness(Harness):
    command = ("sleep", "600")

    def __init__(self, engine):
        self.engine = engine

    def provider(self):
        return DockerProvider.configure(Settings(local_runs=1))

    def existing(self):
        return set(self.engine.created)

    def make_foreign(self, name, **labels):
        container = {"Image": self.image, "Entrypoint": self.command, "Env": [], "Labels": labels, "HostConfig": {}}
        self.engine.create(name, container)
        self.engine.start(name)

    def variables(self, name):
        process = self.engine.processes.get(name)
        return process and process.variables

    def kill(self, name):
        self.engine.processes[name].kill()

    def take(self, offer):
        self.make_foreign("theirs", **{"flash.machine": "theirs", "flash.cards": " ".join(map(uuid, range(4)))})


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("FLASH_DOCKER_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)


def offer_of(scene, gpu, count=1):
    return next(
        one for one in scene.provider.offers(OfferQuery(COUNTS)) if (one.gpu == CPU, one.count) == (not gpu, count)
    )


class TestDocker(Contract):
    @pytest.fixture
    def harness(self, tmp_path, monkeypatch):
        with FakeEngine(tmp_path, {Harness.image: {"NVIDIA_VISIBLE_DEVICES": "all"}}) as engine:
            monkeypatch.setenv("PATH", write_nvidia_smi(tmp_path, *[H100] * 4))
            monkeypatch.setenv("FLASH_DOCKER_SOCKET", f"unix://{engine.socket}")
            monkeypatch.setenv("FLASH_DOCKER_MODELS", "/srv/models")
            yield DockerHarness(engine)

    def test_no_gpu_goes_to_two_runs(self, scene, harness):
        def gpus(machine):
            (request,) = harness.engine.created[machine.name]["HostConfig"]["DeviceRequests"]
            assert harness.variables(machine.name)["NVIDIA_VISIBLE_DEVICES"] == ",".join(request["DeviceIDs"])
            return request["DeviceIDs"]

        pair = offer_of(scene, True, 2)
        first = scene.start(scene.order(pair))
        scene.provider = harness.provider()
        second = scene.start(scene.order(pair))
        assert sorted(gpus(first) + gpus(second)) == [uuid(index) for index in range(4)]
        assert not offer_of(scene, True).available
        harness.kill(first.name)
        assert gpus(scene.start(scene.order(pair))) == [uuid(0), uuid(1)]

    def test_a_run_on_the_cpu_gets_no_gpu_and_others_queue(self, scene, harness):
        offer = offer_of(scene, False)
        machine = scene.start(scene.order(offer))
        assert not harness.engine.created[machine.name]["HostConfig"]["DeviceRequests"]
        assert harness.variables(machine.name)["NVIDIA_VISIBLE_DEVICES"] == "void"
        with pytest.raises(NoCapacityError, match="FLASH_LOCAL_RUNS"):
            scene.provider.launch(scene.order(offer))

    def test_a_container_reaches_loopback_and_reads_the_models(self, scene, harness):
        order = scene.order()
        machine = scene.start(order)
        host = harness.engine.created[machine.name]["HostConfig"]
        assert host["NetworkMode"] == "host" and host["ShmSize"] >= 2**30
        assert {"Type": "bind", "Source": "/srv/models", "Target": "/srv/models", "ReadOnly": True} in host["Mounts"]
        assert harness.engine.processes[order.name].arguments == ["sleep", "600"]

    def test_organisations_do_not_share_their_models(self, scene, harness):
        volumes = []
        for org in ("default", "acme"):
            machine = scene.start(replace(scene.order(), org=org))
            mounts = harness.engine.created[machine.name]["HostConfig"]["Mounts"]
            volumes += [mount["Source"] for mount in mounts if mount["Type"] == "volume"]
        assert volumes == ["flash-cache", "flash-cache-acme"]

    def test_a_pull_holds_its_gpus_and_blocks_nothing(self, scene, harness):
        engine = harness.engine
        whole = offer_of(scene, True, 4)
        engine.registry["host.invalid:5000/new:latest"] = {}
        engine.may_pull.clear()
        dropped = replace(scene.order(whole), image="host.invalid:5000/new")
        scene.provider.launch(dropped)
        assert scene.find(dropped.name).detail == "pulling host.invalid:5000/new"
        assert not offer_of(scene, True).available
        scene.end(scene.find(dropped.name))
        kept = replace(scene.order(whole), image=dropped.image)
        scene.provider.launch(kept)
        engine.may_pull.set()
        scene.until(lambda: scene.find(kept.name).state == "running", "running")
        assert harness.existing() == {kept.name}

    def test_a_failed_pull_says_why(self, scene):
        order = replace(scene.order(), image="absent:1")
        scene.provider.launch(order)
        scene.until(lambda: scene.find(order.name).state == "failed", "failed")
        assert "manifest for absent:1 not found" in scene.find(order.name).detail

    def test_a_container_that_cannot_start_is_declined_and_removed(self, scene, harness):
        with pytest.raises(DeclinedError, match="executable file not found"):
            scene.provider.launch(replace(scene.order(), command=["no-such-program"]))
        harness.engine.has_nvidia_runtime = False
        with pytest.raises(DeclinedError, match="could not select device driver"):
            scene.provider.launch(scene.order())
        assert not harness.existing()

    def test_an_old_driver_is_named(self, scene, tmp_path):
        write_nvidia_smi(tmp_path, H100, driver="550.54.15")
        with pytest.raises(ProviderError, match="driver is 550"):
            scene.offer()

    def test_a_lost_reply_leaves_a_machine_that_is_listed(self, scene, harness):
        order = scene.order()
        harness.engine.loses_replies = True
        with pytest.raises(ProviderError) as caught:
            scene.provider.launch(order)
        assert type(caught.value) is ProviderError and scene.find(order.name).state == "failed"


def test_an_engine_that_is_not_there_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASH_DOCKER_SOCKET", str(tmp_path / "none"))
    with pytest.raises(ProviderError, match=f"Docker did not answer at {tmp_path}"):
        DockerProvider.configure(Settings()).machines()


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "FLASH_DOCKER_SOCKET is not set"),
        ({"SOCKET": "tcp://engine.invalid:2375"}, "Unix socket"),
        ({"SOCKET": "/nowhere/engine.sock", "MODELS": "models"}, "FLASH_DOCKER_MODELS=models"),
    ],
)
def test_it_is_configured_only_when_asked(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(f"FLASH_DOCKER_{name}", value)
    with pytest.raises(NotConfiguredError, match=words):
        DockerProvider.configure(Settings())
