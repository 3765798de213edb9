"""`flash env push`, `pull`, `list` and `delete`, and a run of a local environment, against the embedded server."""

import json

import pytest
from typer.testing import CliRunner

from flash.cli.main import app
from flash.cli.preflight.inputs import gather_inputs, resolve_environment
from flash.common.workspace import Workspace
from flash.core.errors import FlashError
from tests.support.harness.command import Flash, write_spec
from tests.support.harness.tasks import make_spec, write_files

# Under a worker, it says what the trainer can see, and then fails with the secret in its message.
LEAKY = """
import json, pathlib, psutil

def load_environment():
    for trainer in [one for one in psutil.Process().parents() if "flash.train" in one.cmdline()]:
        workspace = pathlib.Path(trainer.cmdline()[-2])
        value = json.loads((workspace / "secrets.json").read_text())["JUDGE_KEY"]
        print("exposed:", value in str(trainer.environ()) + (workspace / "assignment.json").read_text())
        print("." * 3990 + value)
        raise ValueError(f"bad key {value}")
    return Leaky()

class Leaky:
    dataset = [{"input": f"say {n}", "output": "ab"[n % 2]} for n in range(8)]

    def score_response(self, example, response_text):
        return float(response_text == example.output)
"""


@pytest.fixture
def env(flash, tmp_path, monkeypatch):
    """Runs `flash env ... --json` in this process, which saves starting Python for each."""
    plane = flash.json("server", "start")
    monkeypatch.setenv("FLASH_API_URL", plane["url"])
    monkeypatch.setenv("FLASH_API_KEY", plane["api_key"])
    monkeypatch.chdir(tmp_path)
    return lambda *words: json.loads(CliRunner().invoke(app, ["env", *words, "--json"], catch_exceptions=False).stdout)


def test_push_pull_list_and_delete(env, tmp_path):
    write_files(tmp_path / "src", {"My Sums.py": "import a", "a.py": "1", "b.py": "", "dataset/x.pem": ""})
    dry = env("push", "src/My Sums.py", "--dry-run")
    assert (dry["files"], dry["left_out"]) == (["My Sums.py", "a.py"], {"dataset/x.pem": "looks like a secret"})
    assert "My-Sums" not in [one["id"] for one in env("list")]
    assert env("push", "src/My Sums.py", "--project", "café") == dry | {"dry_run": False}
    assert env("list")[0]["pinned"] == dry["pinned"] == f"My-Sums@{dry['digest']}"

    assert env("pull", "My-Sums")["path"] == str(tmp_path / "My-Sums")
    assert env("push", "My-Sums", "--dry-run")["digest"] == dry["digest"]
    write_files(tmp_path / "My-Sums", {"a.py": "edited", "mine.txt": ""})
    with pytest.raises(FlashError, match=r"a\.py exists and differs"):
        env("pull", "My-Sums")
    env("pull", dry["pinned"][:16], "-f")
    assert ((tmp_path / "My-Sums/a.py").read_text(), (tmp_path / "My-Sums/mine.txt").exists()) == ("1", True)
    assert env("pull", "My-Sums", "a.py", "-o", "new/")["path"] == str(tmp_path / "new/a.py")
    with pytest.raises(FlashError, match=r"has no file `\.\./a\.py`"):
        env("pull", "My-Sums", "../a.py")
    (tmp_path / "a.py").symlink_to(tmp_path / "src/b.py")
    with pytest.raises(FlashError, match="in the way"):
        env("pull", "My-Sums", "-o", ".", "-f")

    with pytest.raises(FlashError, match="every version of My-Sums; add -y"):
        env("delete", "My-Sums")
    assert env("delete", "My-Sums", "--project", "café", "-y")["deleted"] == [dry["pinned"]]


def test_an_id_resolves_to_the_same_files_local_or_pushed(env, tmp_path):
    write_files(tmp_path, {"src/twice.py": "import a", "src/a.py": ""})
    pinned = env("push", "src/twice.py")["pinned"]
    workspace = Workspace(tmp_path)
    for reference in ("src/twice.py", "twice"):
        found = resolve_environment(reference, tmp_path / "scratch")
        assert ((found.root / found.entry).read_text(), found.files) == ("import a", ["a.py", "twice.py"])
    with pytest.raises(FlashError, match="there is no folder `thrice`, and no environment `thrice`"):
        resolve_environment("thrice", tmp_path)
    assert gather_inputs(make_spec(id="twice"), workspace, tmp_path).environment.id == pinned


def test_a_run_pushes_its_environment_and_keeps_its_secret(tiny_model, tmp_path):
    write_files(tmp_path, {"leaky.py": LEAKY})
    spec = write_spec(tmp_path, tiny_model, environment={"id": "leaky.py", "secrets": ["JUDGE_KEY"]}, max_steps=1)
    with Flash(tmp_path / "data", JUDGE_KEY="open-sesame-123") as flash:
        run = flash.train(spec, code=1)
        log = flash("runs", "log", run["id"]).stdout
        assert run["spec"]["environment"]["id"] == flash.json("env", "list")[0]["pinned"]
    assert "bad key ***" in run["message"]
    assert "exposed: False" in log
    assert "open-ses" not in log + json.dumps(run)
