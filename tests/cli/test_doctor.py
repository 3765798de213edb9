"""`flash doctor`, and the route behind it."""

import socket
import time

import httpx
import pytest

from flash.common.settings import Settings
from flash.core.machines import PROVIDERS, Offer
from tests.support.fakes.cloud_host import Host
from tests.support.fakes.vast import FakeVast
from tests.support.harness.command import Flash, write_spec
from tests.support.harness.control_plane import SPEC, Machines, World

QWEN = SPEC | {"model": "Qwen/Qwen3-0.6B"}
NO_KEYS = dict.fromkeys(("RUNPOD_API_KEY", "LAMBDA_API_KEY", "VAST_API_KEY", "FREESOLO_API_KEY"), "")
# Imported at start-up from PYTHONPATH. Python takes None here to mean that the module does not exist.
BARE_INSTALL = (
    "import sys; sys.modules.update(dict.fromkeys('fastapi uvicorn sqlalchemy alembic torch peft vllm'.split()))"
)


def statuses(checkup):
    return {check["subject"]: check["status"] for check in checkup["checks"]}


def failures(checkup):
    failed = [check for check in checkup["checks"] if check["status"] == "failed"]
    assert checkup["ok"] == (not failed)
    return {check["subject"]: f"{check['detail']}; {check['advice']}" for check in failed}


def test_a_laptop_passes_until_a_cloud_is_set_up_that_could_not_reach_it(tiny_model, tmp_path):
    spec = write_spec(tmp_path, tiny_model)
    (tmp_path / "rows.jsonl").touch()
    with Flash(tmp_path / "data", **NO_KEYS) as flash, Host(FakeVast(time), tmp_path / "cloud") as host:
        found = statuses(flash.json("doctor", spec))
        assert {found[subject] for subject in ("server", "trainer", "spec", "model", "plane", "local")} == {"ok"}
        assert {found[name] for name in ("docker", "kubernetes", "pool", "runpod", "lambda", "vast")} == {"off"}

        url = flash.json("server", "status")["url"]
        remote = Flash(tmp_path / "other", FLASH_API_URL=url, FLASH_API_KEY="wrong")
        assert list(failures(remote.json("doctor", code=1))) == ["key"]

        flash.variables |= host.settings | {"FLASH_PUBLIC_URL": f"{url}/elsewhere"}
        report = flash("doctor", code=1).stdout
        assert "key accepted" in report and "is not this server" in report and "1 check failed" in report
        assert host.cloud.key not in report and not host.cloud.machines


def test_an_install_without_libraries_is_told_what_it_lacks(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_INSTALL)
    (tmp_path / "rows.jsonl").touch()
    flash = Flash(tmp_path / "data", **NO_KEYS)
    flash.variables["PYTHONPATH"] = f"{tmp_path}:{flash.variables.get('PYTHONPATH', '')}"
    found = statuses(flash.json("doctor"))
    assert {found[subject] for subject in ("server", "trainer", "plane")} == {"warning"}
    failed = failures(flash.json("doctor", write_spec(tmp_path, tiny_model), code=1))
    assert "install Flash again" in failed["server"] and "[train] extra" in failed["trainer"]
    assert not flash.data_dir.exists()


def test_each_fault_has_its_own_line(tmp_path):
    (tmp_path / "file").touch()
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        remote = {"FLASH_API_URL": f"http://127.0.0.1:{silent.getsockname()[1]}", "FLASH_API_KEY": "key"}
        failed = failures(Flash(tmp_path / "file" / "data", **remote).json("doctor", "missing.toml", code=1))
    assert list(failed) == ["data folder", "spec", "plane"]
    assert "FLASH_DATA_DIR" in failed["data folder"] and "did not answer" in failed["plane"]
    assert "FLASH_LOCAL_RUNS=0" in failures(Flash(tmp_path, FLASH_LOCAL_RUNS="0").json("doctor", code=1))["settings"]


def test_a_cloud_run_with_nothing_set_is_told_all_that_it_lacks_at_once(tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input": "a", "output": "b"}\n')
    judge = {"url": "http://127.0.0.1:9/v1", "model": "judge", "api_key_env": "NO_SUCH_KEY", "rubric": "Is it kind?"}
    spec = write_spec(tmp_path, tiny_model, environment={"dataset": "rows.jsonl", "reward": "judge", "judge": judge})
    spec.write_text(spec.read_text() + '[gpu]\nproviders = ["runpod", "lambda"]\n')
    with Flash(tmp_path / "data", **NO_KEYS) as flash:
        for command in (["doctor", spec], ["train", spec, "--dry-run"]):
            done = flash(*command, code=1)
            told = done.stdout + done.stderr
            assert "RUNPOD_API_KEY is not set" in told and "LAMBDA_API_KEY is not set" in told
            assert "no value for NO_SUCH_KEY" in told


class TestTheRoute:
    @pytest.fixture
    def cloud(self):
        return FakeVast()

    def world(self, folder, cloud, public_url="https://plane.example", **options):
        def answer(request):
            if request.url.host == "plane.example":
                return httpx.Response(200, json={"plane": world.plane.id})
            return httpx.Response(200 if request.headers.get("Authorization") == "Bearer good" else 401)

        options |= {"settings": Settings(public_url=public_url), "transport": httpx.MockTransport(answer)}
        unconfigured = {name: f"{name.upper()}_API_KEY is not set" for name in PROVIDERS}
        world = World(folder, cloud.provider(), Machines(), unconfigured=unconfigured, **options)
        return world

    def ask(self, world, hf_token=None, **gpu):
        return failures(world.user.post("/doctor", json={"spec": QWEN | {"gpu": gpu}, "hf_token": hf_token}).json())

    def test_it_counts_only_this_servers_machines_and_rents_none(self, tmp_path, cloud):
        world = self.world(tmp_path, cloud)
        for name in ("theirs", f"{world.plane.machine_prefix}run"):
            cloud.make_foreign(name)
        checkup = world.user.get("/doctor").json()
        (line,) = [check["detail"] for check in checkup["checks"] if check["subject"] == "vast"]
        assert checkup["ok"] and line.endswith(", 1 open machine") and len(cloud.machines) == 2

    def test_a_refused_key_and_a_broken_provider_fail(self, tmp_path, cloud):
        world = self.world(tmp_path, cloud)
        cloud.key = "another"
        world.plane.providers["local"].failing_lists = 1
        failed = failures(world.user.get("/doctor").json())
        assert "check VAST_API_KEY" in failed["vast"] and "try later" in failed["local"]

    def test_it_warns_of_a_gpu_of_no_listed_class(self, tmp_path, cloud):
        world = self.world(tmp_path, cloud)
        assert statuses(world.user.get("/doctor").json())["local"] == "ok"
        world.plane.providers["local"].offers = lambda _: [Offer(provider="local", gpu="H1", count=1, memory_gib=80)]
        (check,) = [check for check in world.user.get("/doctor").json()["checks"] if check["subject"] == "local"]
        assert check["status"] == "warning" and "has no class H1" in check["detail"]

    def test_it_fails_in_the_words_that_refuse_the_run(self, tmp_path, cloud, monkeypatch):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        world = self.world(tmp_path, cloud, public_url="http://localhost:8080")
        failed = self.ask(world, provider="vast")
        assert list(failed) == ["workers' URL", "workers' model"]
        submission = {"spec": QWEN | {"gpu": {"provider": "vast"}}, "package": world.package}
        refusal = world.user.post("/runs", json=submission).json()["detail"]
        assert refusal.splitlines() == [line.removesuffix("; ") for line in failed.values()]
        assert self.ask(self.world(tmp_path, cloud), "good", provider="vast") == {}

    def test_what_the_spec_names_must_exist(self, tmp_path, cloud):
        world = self.world(tmp_path, cloud)
        assert "RUNPOD_API_KEY is not set" in self.ask(world, provider="runpod")["runpod"]
        assert "no GPU `H1000`" in self.ask(world, "good", provider="vast", type="H1000")["spec"]
