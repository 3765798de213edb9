"""The plain install, as far as Linux can stand in for a Mac. `make macos` runs these."""

import re
import subprocess
import sys
import venv

import pytest
from safetensors import safe_open

from tests.support.fakes.hub import cached_model
from tests.support.harness.command import wait_until, write_rows, write_spec
from tests.support.harness.internet import Internet, Laptop
from tests.support.harness.namespaces import require_root
from tests.support.harness.services import program
from tests.support.paths import ROOT

pytestmark = pytest.mark.macos
MODEL = "somebody/tiny"
# In a mount namespace of its own, so that psutil and compiled libraries do not see it either.
WITHOUT_PROC = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_it_resolves_for_apple_silicon_from_wheels_alone_and_without_cuda(python):
    target = ["--python-platform=aarch64-apple-darwin", f"--python-version={python}", "--only-binary=:all:"]
    resolved = subprocess.check_output(
        [program("uv"), "pip", "compile", "--quiet", *target, ROOT / "pyproject.toml"], text=True
    )
    names = re.findall(r"^([\w.-]+)==", resolved, re.MULTILINE)
    assert {"fastapi", "sqlalchemy", "transformers"} <= set(names)
    assert not [name for name in names if re.match("nvidia|cuda|torch|triton|vllm", name)]


@pytest.fixture(scope="module")
def plain_python(tmp_path_factory):
    """That of a fresh virtual environment, after `pip install` with no extra and no lock."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", ROOT], check=True)
    return python


@pytest.mark.timeout(1800)
def test_it_checks_quotes_and_rents_with_no_proc_and_no_torch(plain_python, tiny_model, tmp_path):
    hub = cached_model(tiny_model, MODEL, tmp_path / "hub")
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}", "output": "ok"} for number in range(16)])
    spec = write_spec(tmp_path, MODEL, epochs=1, batch_size=8, eval_examples=0)
    spec.write_text(spec.read_text() + '[gpu]\nprovider = "runpod"\n')
    log = tmp_path / "linux-only.log"
    mac = {"PYTHONPATH": str(ROOT / "tests/support/macos"), "NOT_ON_MACOS_LOG": str(log)}
    require_root()
    with (
        Internet(tmp_path) as internet,
        Laptop(internet.laptop, tmp_path / "data", **(internet.settings | hub | mac)) as flash,
    ):
        host = internet.hosts["runpod"]
        host.variables |= hub
        python = [*internet.laptop.prefix, *WITHOUT_PROC, plain_python, "-P"]
        flash.program = [*python, "-m", "flash"]
        lacks = "import os, importlib.util as u; print(os.path.exists('/proc/self'), u.find_spec('torch'))"
        assert subprocess.check_output([*python, "-c", lacks], text=True).split() == ["False", "None"]

        assert flash.json("doctor", spec)["ok"]
        flash("env", "setup", tmp_path / "env")
        flash("env", "test", tmp_path / "env")
        assert flash.train(spec, "--dry-run")["missing"] == []
        assert flash.train(spec, "--cost")["total_usd"] > 0
        run = flash.train(spec)
        assert (run["state"], run["attempts"][0]["provider"]) == ("done", "runpod")
        with safe_open(flash.export(run["id"], tmp_path / "out") / "adapter_model.safetensors", "numpy") as adapter:
            assert any(adapter.get_tensor(name).any() for name in adapter.keys() if "lora_B" in name)  # noqa: SIM118
        wait_until(lambda: not host.cloud.alive())
        assert flash.json("usage")["cost_usd"] > 0 and host.cloud.machines[0].public_ssh
        on_a_host = flash.train(spec, "--set=gpu.provider=ssh", '--set=gpu.hosts=["lab"]', f"--set=model={tiny_model}")
        assert on_a_host["state"] == "done"
    assert not log.exists(), log.read_text()
