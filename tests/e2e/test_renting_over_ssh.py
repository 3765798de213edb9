"""From a laptop that accepts no connection to an adapter: at each cloud's fake and on a host, over real sshds."""

import json
import os
import re
import subprocess
import time
import venv

import pytest
from safetensors.numpy import load_file

from tests.support.harness.command import wait_until, write_rows, write_spec
from tests.support.harness.internet import LAPTOP, Internet, Laptop
from tests.support.harness.namespaces import require_root
from tests.support.paths import ROOT

pytestmark = [pytest.mark.network, pytest.mark.timeout(1500)]
# Each cap is about half an hour of the cheapest machine.
GPU = {
    "runpod": {"max_cost_usd": 0.35},
    "lambda": {"max_cost_usd": 1.0},
    "vast": {"max_cost_usd": 0.2},
    "ssh": {"max_wall_seconds": 1800, "hosts": '["lab"]'},
}


@pytest.fixture
def internet(tmp_path):
    require_root()
    with Internet(tmp_path) as internet:
        yield internet


@pytest.fixture
def flash(internet):
    with internet.flash() as flash:
        yield flash
        internet.set_link("up")


def spec_in(folder, model, **train):
    write_rows(folder / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(16)])
    return write_spec(folder, model, **({"batch_size": 8, "eval_examples": 0} | train))


def start_everywhere(internet, flash, spec, gpus=GPU):
    """A run at each provider, whose trainer has its inputs and is held before its first step."""
    internet.clock.hold_trainers()
    runs = {}
    for name, gpu in gpus.items():
        sets = [f"--set=gpu.{key}={value}" for key, value in {"provider": name, **gpu}.items()]
        started = flash("train", spec, "--background", "--json", *sets)
        assert ("cannot end itself" in started.stderr) == (name == "lambda")
        assert ("its disk bills on" in started.stderr) == (name in ("runpod", "vast"))
        runs[name] = json.loads(started.stdout)["id"]
    wait_until(lambda: len(internet.clock.trainers()) == len(gpus), 400)
    return runs


def ended(flash, runs):
    wait_until(lambda: all(run["ended_at"] for run in flash.json("runs", "list")), 400)
    return {name: flash.status(run) for name, run in runs.items()}


def assert_nothing_is_left(internet, flash):
    wait_until(lambda: not any(cloud.alive() for cloud in internet.clouds.values()) and not internet.lab.machines())
    wait_until(lambda: not flash.json("usage")["open_machines"])
    assert [len(cloud.machines) for cloud in internet.clouds.values()] == [1, 1, 1]


def assert_trained(flash, run, folder):
    weights = load_file(flash.export(run, folder) / "adapter_model.safetensors")
    assert any(weight.any() for key, weight in weights.items() if "lora_B" in key)


def test_a_cut_link_and_a_stopped_server_lose_no_step(internet, flash, tiny_model, tmp_path):
    with internet.laptop.socket() as listener, internet.outside.socket() as caller:
        listener.bind((LAPTOP, 8000))
        listener.listen()
        caller.settimeout(1)
        with pytest.raises(TimeoutError):
            caller.connect((LAPTOP, 8000))
    runs = start_everywhere(internet, flash, spec_in(tmp_path, tiny_model, max_steps=6, save_at_steps=[2, 4]))
    log = flash.data_dir / "server.log"

    internet.set_link("down")
    internet.clock.release_trainers()
    wait_until(lambda: not internet.clock.trainers() and log.read_text().count("the connection was cut") == 4, 400)
    for _ in range(36):  # Six minutes, in steps so short that the server does not take them for its own sleep.
        internet.clock.advance(10)
        time.sleep(0.4)
    assert [(run["state"], run["step"]) for run in flash.json("runs", "list")] == [("running", 0)] * 4
    flash("server", "stop")
    internet.clock.advance(11 * 60)
    time.sleep(5)
    internet.set_link("up")
    flash("server", "start")

    for name, run in ended(flash, runs).items():
        assert (run["state"], run["step"], len(run["attempts"])) == ("done", 6, 1), name
        metrics = flash.json("runs", "metrics", run["id"])
        assert [one["step"] for one in metrics] == [1, 2, 3, 4, 5, 6]
        assert {2, 4, 6} <= {one["step"] for one in flash.json("runs", "checkpoint", run["id"])}
        assert_trained(flash, run["id"], tmp_path / f"adapter-{name}")
    assert_nothing_is_left(internet, flash)
    for name, cloud in internet.clouds.items():
        print(f"{name}: billed ${cloud.bill():.3f} of ${GPU[name]['max_cost_usd']}")
        assert 0 < cloud.bill() <= GPU[name]["max_cost_usd"]


def sleep_until_stopped(internet):
    """Until no trainer is left, and the machines that can have stopped themselves."""
    own_keys = [internet.clouds["runpod"], internet.clouds["vast"]]
    deadline = time.monotonic() + 600
    while internet.clock.trainers() or any(cloud.machines[0].working for cloud in own_keys):
        assert time.monotonic() < deadline
        internet.clock.advance(3)
        time.sleep(0.15)
    assert all(cloud.alive() for cloud in own_keys)
    return own_keys


def test_with_the_defaults_a_run_that_finishes_during_a_night_away_is_whole(internet, flash, tiny_model, tmp_path):
    spec = spec_in(tmp_path, tiny_model, max_steps=6, save_at_steps=[2, 4], eval_examples=4)
    runs = start_everywhere(internet, flash, spec, {"runpod": {}, "vast": {}})
    flash("server", "stop")
    internet.clock.release_trainers()
    wait_until(lambda: not internet.clock.trainers(), 400)
    own_keys = sleep_until_stopped(internet)
    internet.clock.advance(10 * 3600)
    flash("server", "start")

    for name, run in ended(flash, runs).items():
        assert (run["state"], run["step"], len(run["attempts"])) == ("done", 6, 1) and run["verdict"], name
        assert [one["step"] for one in flash.json("runs", "metrics", run["id"])] == [1, 2, 3, 4, 5, 6]
        assert {2, 4, 6} <= {one["step"] for one in flash.json("runs", "checkpoint", run["id"])}
        assert_trained(flash, run["id"], tmp_path / f"adapter-{name}")
    wait_until(lambda: not any(cloud.alive() for cloud in own_keys) and not flash.json("usage")["open_machines"])
    for cloud in own_keys:
        run = flash.status(runs[cloud.name])
        cap = run["caps"]["max_cost_usd"]
        print(f"{cloud.name}: billed ${cloud.bill():.4f}, ledger ${run['cost_usd']:.4f}, cap ${cap:.2f}")
        assert len(cloud.machines) == 1 and cloud.bill() <= cap
        assert run["cost_usd"] == pytest.approx(cloud.bill(), abs=0.02)


def test_with_the_server_away_each_worker_keeps_its_cap_and_its_steps(internet, flash, tiny_model, tmp_path):
    runs = start_everywhere(internet, flash, spec_in(tmp_path, tiny_model, max_steps=100_000))
    internet.clock.release_trainers()
    wait_until(lambda: all(run["step"] for run in flash.json("runs", "list")), 400)
    heard = {name: flash.status(run)["step"] for name, run in runs.items()}
    flash("server", "stop")
    own_keys = sleep_until_stopped(internet)
    internet.clock.advance(2 * 3600)
    flash("server", "start")

    found = ended(flash, runs)
    assert_nothing_is_left(internet, flash)
    for cloud in own_keys:
        cap = GPU[cloud.name]["max_cost_usd"]
        run = flash.status(runs[cloud.name])
        print(f"{cloud.name}: billed ${cloud.bill():.4f}, ledger ${run['cost_usd']:.4f}, cap ${cap}")
        assert 0.6 * cap < cloud.bill() <= cap and run["cost_usd"] == pytest.approx(cloud.bill(), abs=0.02)
    for name, run in found.items():
        last = flash.json("runs", "checkpoint", runs[name])[-1]
        assert (run["reason"], last["step"]) == ("time_cap" if name == "ssh" else "cost_cap", run["step"]), name
        assert run["step"] > heard[name]


def test_the_readmes_three_commands_rent_from_a_fresh_virtual_environment(internet, tiny_model, tmp_path):
    readme = (ROOT / "README.md").read_text()
    install, *rest = re.search(r"## Rent a GPU\n.*?```sh\n(.*?)```", readme, re.S)[1].splitlines()
    assert len(rest) <= 2
    venv.create(tmp_path / "fresh", with_pip=True)
    cloud = internet.clouds["runpod"]
    flash = Laptop(internet.laptop, tmp_path / "data", FLASH_RUNPOD_URL=internet.settings["FLASH_RUNPOD_URL"])
    flash.program = [*internet.laptop.prefix, str(tmp_path / "fresh/bin/flash")]
    flash.variables |= {"PATH": f"{tmp_path}/fresh/bin:{os.defpath}", "PYTHONPATH": "", "PIP_COMPILE": "0"}
    subprocess.run(["sh", "-ec", install], cwd=ROOT, env=flash.variables, check=True, stdout=subprocess.DEVNULL)
    assert not list(tmp_path.glob("fresh/lib/*/site-packages/torch"))
    spec_in(tmp_path, tiny_model, epochs=1)
    script = "\n".join(rest).replace("=...", f"={cloud.key}")

    with flash:
        subprocess.run([*internet.laptop.prefix, "sh", "-ec", script], cwd=tmp_path, env=flash.variables, check=True)
        (run,) = flash.json("runs", "list")
        assert_trained(flash, run["id"], tmp_path / "adapter")
        wait_until(lambda: not cloud.alive())
    assert len(cloud.machines) == 1 and cloud.machines[0].public_ssh
