import tarfile
from contextlib import closing

import psutil
import pytest

from flash.core.errors import InputError
from flash.envs.package import pack
from tests.command import wait_until, write_rows
from tests.tasks import load_task, make_spec

ENVIRONMENT = """
import os, subprocess, time
from flash.envs import EnvironmentSingleTurn, RewardResult
from helpers.words import PREFIX

class Environment(EnvironmentSingleTurn):
    def __init__(self, scale):
        self.scale = scale
        print("noise on standard output")

    def build_prompt_messages(self, example, prompt_text):
        return [{"role": "user", "content": PREFIX + example.input}]

    async def score_response(self, example, response_text):
        return {
            "plain": lambda: self.scale * example.record["weight"],
            "result": lambda: RewardResult(0.25),
            "secret": lambda: "HF_TOKEN" in os.environ,
            "none": lambda: None,
            "nan": lambda: float("nan"),
            "error": lambda: RewardResult(0.0, error="judge is down"),
            "raise": lambda: 1 / 0,
            "hang": lambda: time.sleep(600),
            "helper": lambda: subprocess.Popen(["sleep", "600"]).pid,
            "die": lambda: os._exit(7),
        }[response_text]()

def load_environment(scale=1):
    return Environment(scale)
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "env"
    for name in ("dataset", "helpers"):
        (folder / name).mkdir(parents=True)
    (folder / "environment.py").write_text(ENVIRONMENT)
    (folder / "helpers" / "words.py").write_text("from far import PREFIX")
    (folder / "far.py").write_text("PREFIX = 'Q: '")
    (folder / "unused.py").touch()
    (folder / ".env").write_text("KEY=1")
    (folder / "server.pem").write_text("key")
    write_rows(folder / "dataset" / "train.jsonl", [{"input": " hi ", "output": "yo", "weight": 2}])
    return folder


@pytest.mark.parametrize("entry", ["", "environment.py"])
def test_rows_prompts_and_scores(folder, tmp_path, entry, monkeypatch, capfd):
    monkeypatch.setenv("HF_TOKEN", "not-for-the-environment")
    with closing(load_task(make_spec(id=folder / entry, params={"scale": 3}, system="Be kind."), tmp_path)) as task:
        (example,) = task.train
        assert [message["content"] for message in example.prompt + example.answer] == ["Be kind.", "Q: hi", "yo"]
        assert [task.score(example, text).value for text in ("plain", "result", "secret")] == [6, 0.25, 0]
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ("none", "returned None"),
        ("nan", "returned nan"),
        ("error", "judge is down"),
        ("raise", "ZeroDivisionError"),
        ("hang", "did not answer within 2 s"),
        ("die", "died (exit status 7)"),
    ],
)
def test_a_failure_leaves_that_answer_unscored_and_the_next_one_works(folder, tmp_path, response, cause):
    with closing(load_task(make_spec(id=folder, timeout_seconds=2), tmp_path)) as task:
        score = task.score(task.train[0], response)
        assert score.value is None
        assert cause in score.error
        assert task.score(task.train[0], "plain").value == 2


def test_what_an_environment_started_ends_with_it(folder, tmp_path):
    with closing(load_task(make_spec(id=folder), tmp_path)) as task:
        helper = psutil.Process(int(task.score(task.train[0], "helper").value))
    assert wait_until(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE, seconds=10)


@pytest.mark.parametrize(
    ("code", "params", "message"),
    [
        ("import missing_module", {}, 'File "environment.py", line 1(.|\n)*No module named'),
        ("x = 1", {}, "must define load_environment"),
        ("def load_environment(): return 3", {}, "returned int, which has no score_response"),
        (ENVIRONMENT.replace("def build_prompt_messages", "def step_episode"), {}, "single-turn environments only"),
        (
            ENVIRONMENT.replace("def build_prompt_messages", "dataset = [dict(input='a', system='b')]\n    def other"),
            {},
            "more than a text",
        ),
        (ENVIRONMENT, {"scael": 2}, "environment.params.scael: .* did you mean `scale`"),
    ],
)
def test_a_broken_environment_says_why(folder, tmp_path, code, params, message):
    (folder / "environment.py").write_text(code)
    with pytest.raises(InputError, match=message):
        load_task(make_spec(id=folder, params=params), tmp_path)


@pytest.mark.parametrize(("entry", "more"), [("", {"unused.py"}), ("environment.py", set())])
def test_what_ships(folder, tmp_path, entry, more):
    first, second, spec = tmp_path / "first", tmp_path / "second", make_spec(id=folder / entry).environment
    pack(spec, first)
    (folder / "far.py").touch()
    pack(spec, second)
    assert first.read_bytes() == second.read_bytes()
    with tarfile.open(first) as tar:
        names = {name.removeprefix("code/") for name in tar.getnames()}
    assert names == {"environment.py", "helpers/words.py", "far.py", "dataset/train.jsonl"} | more
