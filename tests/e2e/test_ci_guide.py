"""The commands of docs/guides/ci.md, as they stand there, against `flash-server`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from safetensors import safe_open

from tests.support.harness.command import write_rows, write_spec
from tests.support.harness.replica import Replica
from tests.support.harness.reported_runs import FALLING, JUDGE_DOWN, RISING, judged
from tests.support.harness.services import program
from tests.support.harness.tasks import AGREE, ROWS
from tests.support.models.tiny import write_model
from tests.support.paths import ROOT

PAGE = (ROOT / "docs/guides/ci.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A hub cache in which the guide's model is a tiny one, wide enough to become sure of an answer."""
    cache = tmp_path_factory.mktemp("hub")
    commit = "0" * 40
    repository = cache / f"models--{re.search(r'model: .(.+).,', PAGE)[1].replace('/', '--')}"
    write_model(repository / "snapshots" / commit, hidden_size=96, initializer_range=0.1)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return cache


@pytest.fixture(scope="module")
def server(hub, tmp_path_factory):
    settings = {"FLASH_HOST_PROVIDERS": "local", "FLASH_PROVIDERS": "local", "FLASH_DEVICE": "cpu"}
    settings["HF_HUB_CACHE"] = str(hub)
    with Replica(tmp_path_factory.mktemp("server"), **settings) as server:
        admin = server.client(re.search(r"flash_[\w-]{43}", server.output)[0])
        team = server.client(admin.post("/orgs", json={"name": "team"}).json()["admin_key"]["key"])
        server.key = team.post("/keys", json={"name": "ci"}).json()["key"]
        yield server


def run_script(script, folder, server, **variables):
    path = [Path(sys.executable).parent, Path(program("jq")).parent, Path(program("curl")).parent, *os.get_exec_path()]
    variables |= {"FLASH_API_URL": server.url, "FLASH_API_KEY": server.key, "HF_HUB_OFFLINE": "1"}
    variables |= {"PATH": os.pathsep.join(map(str, path)), "HOME": str(folder)}
    variables |= {name: os.environ[name] for name in ("PYTHONPATH", "OMP_NUM_THREADS") if name in os.environ}
    return subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)


def run_job(folder, server, number):
    """Its steps in turn, until one fails. Flash is installed already."""
    (workflow,) = blocks("yaml")
    job = yaml.safe_load(workflow)["jobs"]["train"]
    assert set(job["env"]) == {"FLASH_API_URL", "FLASH_API_KEY"}
    steps = [step["run"] for step in job["steps"] if "run" in step and not step["run"].startswith("pip install")]
    return run_script("\n".join(steps), folder, server, GITHUB_RUN_ID=number)


def assert_trained(folder):
    assert json.loads((folder / "adapter_config.json").read_text())["peft_type"] == "LORA"
    with safe_open(folder / "adapter_model.safetensors", "numpy") as adapter:
        assert any(adapter.get_tensor(name).any() for name in adapter.keys() if "lora_B" in name)  # noqa: SIM118


def test_curl_alone_pushes_quotes_trains_follows_and_fetches(server, tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "environment.py").write_text(AGREE)
    (tmp_path / "env" / ".env").write_text("JUDGE=secret")
    runs = []
    script = "\n".join(blocks("bash"))
    for _ in range(2):  # As when the job is tried again.
        done = run_script(script, tmp_path, server, BUILD_ID="7")
        assert done.returncode == 0 and "step 24/24" in done.stdout, done.stdout + done.stderr
        runs.append(json.loads((tmp_path / "run.json").read_text())["id"])
    assert runs[0] == runs[1] and json.loads((tmp_path / "pushed.json").read_text())["file_count"] == 1
    assert json.loads((tmp_path / "quote.json").read_text())["steps"] == 24
    assert_trained(tmp_path / "adapter")

    (tmp_path / "env" / "environment.py").write_text(f"{AGREE}# changed")
    refused = run_script(script, tmp_path, server, BUILD_ID="7")
    assert refused.returncode and f"was used for {runs[0]}" in refused.stderr


@pytest.mark.parametrize(
    ("verdict", "passes", "told"),
    [
        (judged("exact", JUDGE_DOWN)[0], True, "12 after could not be scored"),
        (judged("exact", RISING, suites={"safety": FALLING})[0], False, "suite safety got worse"),
        (None, False, "out of memory"),
    ],
)
def test_the_curl_gate_has_the_rule_of_require_gain(tmp_path, verdict, passes, told):
    warnings = [] if verdict else [{"code": "no_verdict", "text": "out of memory"}]
    (tmp_path / "run.json").write_text(json.dumps({"verdict": verdict, "warnings": warnings}))
    gate = run_script(blocks("bash")[-1], tmp_path, SimpleNamespace(url="", key=""))
    assert (gate.returncode == 0) == passes and told in gate.stdout


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.slow
def test_the_job_passes_only_with_a_gain(server, hub, tmp_path, learns):
    """Its model is a folder, which the server cannot see and so has to be sent."""
    (model,) = hub.glob("*/snapshots/*")
    write_rows(tmp_path / "rows.jsonl", ROWS)
    train = {"batch_size": 8, "eval_examples": 20, "learning_rate": 1e-3, "max_steps": 24 if learns else 1}
    write_spec(tmp_path, model, environment={"dataset": "rows.jsonl", "reward": "exact"}, **train)
    job = run_job(tmp_path, server, number=str(int(learns)))
    assert job.returncode == (0 if learns else 1), job.stderr
    assert "cannot see the model's folder" in job.stderr
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["state"], run["verdict"]["result"]) == ("done", "better" if learns else "no clear change")
    if learns:
        assert_trained(tmp_path / "adapter")
    else:
        assert "is not above 0" in job.stderr and not (tmp_path / "adapter").exists()
