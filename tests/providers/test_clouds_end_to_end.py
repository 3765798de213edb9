"""`flash train` to an adapter, through the embedded server, a provider, its fake on loopback and a real worker."""

import json
import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import psutil
import pytest
from safetensors.torch import load_file

from tests.support.fakes.cloud_host import IMAGE, Host
from tests.support.fakes.lambda_cloud import FakeLambda
from tests.support.fakes.runpod import FakeRunPod
from tests.support.fakes.vast import FakeVast
from tests.support.harness.command import Flash, wait_until, write_rows, write_spec

MODEL = "somebody/tiny"
FAULTS = {
    "runpod": ["throttled", "stale_stock", "lost_reply", "failing_delete"],
    "lambda": ["bad_gateway", "garbled_reply"],
    "vast": ["throttled", "low_bid"],
}
# The ledger learns that Vast has begun to charge only at the server's next listing.
UNSEEN_SECONDS = {"runpod": 5, "lambda": 5, "vast": 12}


@pytest.fixture(scope="module")
def hub(tiny_model, tmp_path_factory):
    """Variables under which the model comes from a cache: a rented machine cannot see a folder."""
    home = tmp_path_factory.mktemp("hub")
    commit = "a" * 40
    repository = home / "hub" / f"models--{MODEL.replace('/', '--')}"
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def hosts(hub, tmp_path_factory):
    with ExitStack() as stack:
        yield {
            fake.name: stack.enter_context(Host(fake(time), tmp_path_factory.mktemp(fake.name), **hub))
            for fake in (FakeRunPod, FakeLambda, FakeVast)
        }


@pytest.fixture(scope="module")
def flash(hosts, hub, tmp_path_factory):
    settings = {name: value for host in hosts.values() for name, value in host.settings.items()}
    with Flash(tmp_path_factory.mktemp("data"), FLASH_WORKER_IMAGE=IMAGE, **hub, **settings) as command:
        yield command


def trainers_variables(host):
    with suppress(psutil.Error):
        for worker in list(host.processes.values()):
            for child in psutil.Process(worker.pid).children(recursive=True):
                if "flash.train" in child.cmdline():
                    return child.environ()


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.slow] * (one != "runpod")) for one in FAULTS])
def test_a_spec_becomes_an_adapter_and_leaves_no_machine(name, flash, hosts, tmp_path):
    host = hosts[name]
    cloud = hosts[name].cloud
    cloud.page_size = 2
    theirs = [cloud.make_foreign(f"theirs-{n}") for n in range(2)]
    for fault in FAULTS[name]:
        cloud.inject(fault)
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(16)])
    spec = write_spec(tmp_path, MODEL, epochs=1, batch_size=8, eval_examples=0)

    process = flash.start("train", spec, f"--set=gpu.provider={name}", "--set=gpu.spot=true", "--json")
    variables = wait_until(lambda: process.poll() is not None or trainers_variables(host), 300)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    wait_until(lambda: cloud.alive() == theirs)

    run = flash.status(json.loads(output)["id"])
    assert (run["state"], run["step"]) == ("done", 2)
    weights = load_file(flash.export(run["id"], tmp_path / "adapter") / "adapter_model.safetensors")
    assert any(weight.any() for key, weight in weights.items() if "lora_B" in key)
    assert all(cloud.happened[fault] for fault in FAULTS[name])
    (machine,) = [machine for machine in cloud.machines if machine.starts]
    secrets = {cloud.key, machine.own_key, machine.variables["FLASH_WORKER_TOKEN"]}
    assert machine.starts == 1 and secrets.isdisjoint(variables.values())
    least, most = (
        cloud.cost(replace(machine, gone_at=machine.gone_at + way * UNSEEN_SECONDS[name])) for way in (-1, 1)
    )
    assert run["cost_usd"] > 0 and least * 0.999 <= run["cost_usd"] <= most * 1.001
    assert cloud.bill() == cloud.cost(machine)


@pytest.mark.slow
def test_a_second_run_trains_on_the_first_ones_machine(flash, hosts, tmp_path):
    cloud = hosts["runpod"].cloud
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(16)])
    spec = write_spec(tmp_path, MODEL, epochs=1, batch_size=8, eval_examples=0)
    before = len(cloud.machines)
    first = flash.train(spec, gpu__provider="runpod", gpu__keep_seconds=300)
    assert f"at the cost of {first['id']}" in flash("usage").stdout
    second = flash.train(spec, gpu__provider="runpod")
    (machine,) = cloud.machines[before:]
    wait_until(lambda: machine.gone_at)
    runs = [flash.status(run["id"]) for run in (first, second)]
    assert [(run["state"], run["step"]) for run in runs] == [("done", 2)] * 2 and machine.starts == 1
    unseen = UNSEEN_SECONDS["runpod"] * runs[0]["attempts"][0]["hourly_usd"] / 3600
    assert sum(run["cost_usd"] for run in runs) == pytest.approx(cloud.cost(machine), abs=unseen)
