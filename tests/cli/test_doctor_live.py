"""`flash doctor --live`, against RunPod's fake with a real worker."""

import json
import time

import pytest

from flash.cli.preflight.live import MODEL
from tests.cli.test_doctor import NO_KEYS, failures, statuses
from tests.support.fakes.cloud_host import IMAGE, Host
from tests.support.fakes.hub import cached_model
from tests.support.fakes.runpod import FakeRunPod
from tests.support.harness.command import Flash, wait_until


@pytest.fixture(scope="module")
def hub(tiny_model, tmp_path_factory):
    return cached_model(tiny_model, MODEL, tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="module")
def host(hub, tmp_path_factory):
    with Host(FakeRunPod(time), tmp_path_factory.mktemp("cloud"), **hub) as host:
        yield host


@pytest.fixture(scope="module")
def flash(host, hub, tmp_path_factory):
    with Flash(tmp_path_factory.mktemp("data"), FLASH_WORKER_IMAGE=IMAGE, **hub, **NO_KEYS | host.settings) as flash:
        yield flash


def test_nothing_is_rented_without_consent_or_a_key(flash, host):
    told = flash("doctor", "--live", "runpod", code=1).stderr
    assert "RTX 4090" in told and "capped at $0.2" in told and "--yes" in told
    assert "LAMBDA_API_KEY" in failures(flash.json("doctor", "--live", "lambda", "--yes", code=1))["lambda"]
    assert "is not a cloud" in flash("doctor", "--live", "local", code=1).stderr
    assert not host.cloud.calls["launch"]


@pytest.mark.network
def test_it_takes_a_step_on_the_cheapest_machine_and_ends_it(flash, host):
    checkup = flash.json("doctor", "--live", "runpod", "--yes")
    found = statuses(checkup)
    held = ("runpod", "billing", "launch", "price", "boot", "step", "upload", "termination", "cost")
    assert {subject: found[subject] for subject in held} == dict.fromkeys(held, "ok")
    machine = host.cloud.machines[-1]
    assert machine.request["gpu"]["id"] == "NVIDIA GeForce RTX 4090" and not host.cloud.alive()
    assert 0 < checkup["cost_usd"] < 0.05 and flash.status(checkup["run"])["step"] == 1


@pytest.mark.network
def test_a_machine_that_does_not_boot_is_the_finding_and_is_ended(flash, host):
    host.cloud.inject("stuck", times=2)
    process = flash.start("doctor", "--live", "runpod", "--yes", "--json")
    (machine,) = wait_until(host.cloud.alive)
    with host.cloud.lock:
        host.cloud.break_down(machine)
    checkup = json.loads(process.communicate()[0])
    assert process.returncode == 1 and list(failures(checkup)) == ["boot"] and "ERROR" in failures(checkup)["boot"]
    assert statuses(checkup)["termination"] == "ok" and not host.cloud.alive()
