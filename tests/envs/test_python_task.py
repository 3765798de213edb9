"""The contract of an `environment.py`: how it is loaded, where its rows come from, and how it scores."""

import importlib.metadata
import json

import psutil
import pytest

from flash.core.errors import InputError
from flash.envs.loading import make_task
from flash.envs.packaging.package import PackageLayout
from tests.support.harness.command import wait_until
from tests.support.harness.scripted import RENDERER, Stage, scripted_stage
from tests.support.harness.tasks import make_spec, write_files, write_wheel
from tests.support.models.templates import chat, trained_text

ENVIRONMENT = """
import os, subprocess, sys, time
from flash.envs import EnvironmentSingleTurn, RewardResult
from helpers.words import PREFIX

class Environment(EnvironmentSingleTurn):
    def __init__(self, scale):
        self.scale = scale
        print("noise on standard output")

    def build_prompt_messages(self, example, prompt_text):
        example.metadata["prompted"] = True
        return [{"role": "user", "content": PREFIX + example.input}]

    async def score_response(self, example, response_text):
        return {
            "plain": lambda: self.scale * example.record["weight"] * example.metadata["prompted"],
            "result": lambda: RewardResult(0.25),
            "token": lambda: "HF_TOKEN" in os.environ,
            "text": lambda: "1",
            "error": lambda: RewardResult(0.0, error="judge is down"),
            "exit": lambda: sys.exit(3),
            "helper": lambda: subprocess.Popen(["sleep", "600"]).pid,
            "die": lambda: os._exit(7),
        }[response_text]()

def load_environment(scale=1):
    return Environment(scale)
"""
FILES = {
    "helpers/words.py": "PREFIX = 'Q: '",
    "dataset/train.jsonl": json.dumps({"input": " hi ", "output": "yo", "weight": 2}),
}
# An environment whose class holds `{}`, and whose factory takes anything.
PLAIN = """
class Plain:
    {}

    def score_response(self, example, text):
        return 1

def load_environment(**given):
    return Plain()
"""


def test_rows_prompts_and_scores(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HF_TOKEN", "not-for-the-environment")
    with scripted_stage(tmp_path, ENVIRONMENT, FILES, params={"scale": 3}, system="Be kind.") as stage:
        (example,) = stage.task.train
        assert [message["content"] for message in example.prompt + example.answer] == ["Be kind.", "Q: hi", "yo"]
        assert stage.rewards("plain", "result", "token") == [6, 0.25, 0]
    assert capfd.readouterr().out == ""


def test_a_failure_costs_only_that_answer_and_the_next_one_works(tmp_path):
    causes = {"text": "returned '1'", "error": "judge is down", "exit": "sys.exit", "die": "died (exit status 7)"}
    with scripted_stage(tmp_path, ENVIRONMENT, FILES) as stage:
        for response, cause in causes.items():
            failed, fine = stage.play(response, "plain")
            assert (failed.score.value, fine.score.value) == (0 if response in ("exit", "die") else None, 2)
            assert cause in failed.score.error


def test_what_an_environment_started_ends_with_it(tmp_path):
    with scripted_stage(tmp_path, ENVIRONMENT, FILES) as stage:
        helper = psutil.Process(int(stage.rewards("helper")[0]))
    assert wait_until(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE, seconds=10)


@pytest.mark.parametrize(
    ("code", "params", "message"),
    [
        ("import missing_module", {}, 'File "environment.py", line 1(.|\n)*No module named'),
        ("x = 1", {}, "must define load_environment"),
        ("def load_environment(): return 3", {}, "returned int, which has no score_response"),
        (PLAIN.format("").replace("Plain()", "Plain"), {}, "returned the class Plain"),
        (PLAIN.format("dataset = []"), {}, "dataset is empty"),
        (PLAIN.format("dataset = ['a', 3]"), {}, "row 2: a row must be a dict"),
        (PLAIN.format("dataset = [{'text': 'a'}]"), {}, r"row 1: none of the columns \(text\)"),
        (PLAIN.format("dataset = ['\\ud83d']"), {}, "row 1.*surrogate"),
        (PLAIN.format("tools = {'a': len}"), {}, "`tools` must be a list"),
        (PLAIN.format(""), {"split": "hard"}, "there is no dataset/hard.jsonl"),
        (ENVIRONMENT, {"scael": 2}, "environment.params.scael: .* did you mean `scale`"),
    ],
)
def test_a_broken_environment_says_why(tmp_path, code, params, message):
    with pytest.raises(InputError, match=message), scripted_stage(tmp_path, code, FILES, params=params):
        pass


@pytest.mark.parametrize(
    ("own", "params", "expected"),
    [
        ("dataset = ['own']", {"records": ["given"], "dataset_path": "other.csv"}, "given"),
        ("dataset = ['own']", {"dataset_path": "other.csv", "split": "hard"}, "other"),
        ("dataset = ['own']", {"dataset_path": "dataset/train.jsonl", "split": "hard"}, "hard"),
        ("dataset = ['own']", {"split": "train"}, "own"),
        ("examples = ['own']", {}, "own"),
        ("", {}, "default"),
    ],
)
def test_which_rows_come_first(tmp_path, own, params, expected):
    files = {
        "dataset/train.jsonl": '"default"',
        "train.json": '["root"]',
        "hard.json": '["hard"]',
        "other.csv": "input\nother",
    }
    with scripted_stage(tmp_path, PLAIN.format(own), files, params=params) as stage:
        assert [example.input for example in stage.task.train] == [expected]


def test_rows_of_any_format_need_no_prompt_builder(tmp_path):
    row = {
        "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}],
        "tools": [{"name": "f"}],
    }
    code = PLAIN.format("").replace("return 1", "return (example.input, example.output) == ('Hi', text)")
    with scripted_stage(
        tmp_path, code, {"train.jsonl": json.dumps(row), "TRAINING_CONTRACT.md": "Be kind.\n"}
    ) as stage:
        (example,) = stage.task.train
        assert [message["content"] for message in example.prompt + example.answer] == ["Be kind.", "Hi", "Yo"]
        assert (len(example.tools), stage.rewards("Yo", "No")) == (1, [1, 0])


def test_a_single_turn_environment_is_asked_and_scored_on_a_logs_last_turn(tmp_path):
    code = PLAIN.format("").replace("return 1", "return example.output == text")
    files = {"train.jsonl": json.dumps({"messages": chat("2+0?", "2", "times 10?", "20")})}
    with scripted_stage(tmp_path, code, files, algorithm="sft") as stage:
        (row,) = stage.data.rows
        assert (row.example.prompt, row.example.expected) == (chat("2+0?", "2", "times 10?"), "20")
        assert trained_text(RENDERER, row.samples) == "2<|im_end|>20<|im_end|>"


def test_rows_that_differ_only_in_a_secret_are_different_tasks(tmp_path):
    code = PLAIN.format("dataset = [{'input': 'Guess.', 'metadata': {'secret': n % 50}} for n in range(100)]")
    with scripted_stage(tmp_path, code) as stage:
        assert (len(stage.data.held_out), stage.data.set_aside) == (10, 20)


def test_a_malformed_answer_does_not_change_the_form_that_a_reward_function_gets(tmp_path):
    code = """
import re

def reward_funcs(completions):
    return [len(re.search("<a>(.*)</a>", text)[1].strip()) if "<a>" in text else 0 for text in completions]
"""
    with scripted_stage(tmp_path, code, FILES) as stage:
        assert stage.rewards("<a>77</a>", "x") == [2, 0]
        assert "NoneType" in stage.play("<a>7")[0].score.error
        assert stage.rewards("<a>77</a>", "x") == [2, 0]


def test_a_scorer_of_groups_gets_the_whole_group(tmp_path):
    code = PLAIN.format(
        "dataset = ['a']\n    def score_responses(self, example, texts): return [sorted(texts).index(t) for t in texts]"
    )
    with scripted_stage(tmp_path, code) as stage:
        assert stage.rewards("m", "z", "a") == [1, 2, 0]


def test_reward_functions_in_trls_form(tmp_path):
    code = """
def matches(completions, answer, **_):
    return [float(text == right) for text, right in zip(completions, answer)]

async def brief(completions, prompts):
    try:
        return [None if turns[0]["content"] == "skip" else -len(turns[0]["content"]) for turns in completions]
    except TypeError:
        return [0] * len(completions)

reward_funcs, reward_weights = [matches, brief], [10, 0.5]
"""
    with scripted_stage(tmp_path, code, {"train.jsonl": '{"prompt": "2+2", "answer": "4"}'}) as stage:
        assert stage.rewards("4", "five", "skip") == [9.5, -2, 0]


CROWD = """
import threading, time

class Crowd:
    dataset, inside, lock = ["a"], 0, threading.Lock()
    {}

    def score_response(self, example, text):
        with self.lock:
            self.inside += 1
        time.sleep(0.1)
        with self.lock:
            self.inside -= 1
            return self.inside + 1

def load_environment():
    return Crowd()
"""


@pytest.mark.parametrize(
    ("setting", "most"), [("", range(4, 9)), ("max_score_concurrency = 3", [2, 3]), ("reward_thread_safe = False", [1])]
)
def test_how_many_answers_are_scored_at_once(tmp_path, setting, most):
    with scripted_stage(tmp_path, CROWD.format(setting)) as stage:
        assert max(stage.rewards(*"abcdefgh")) in most


@pytest.mark.parametrize(
    "body",
    [
        "try: signal.signal(signal.SIGALRM, print)\n        except ValueError: return 0\n        return 1",
        "return DATABASE.execute('select 1').fetchone()[0]",
    ],
    ids=["an alarm", "sqlite"],
)
def test_a_reward_that_needs_the_main_thread_gets_it(tmp_path, body):
    code = "import signal, sqlite3\nDATABASE = sqlite3.connect(':memory:')" + PLAIN.format("dataset = ['a']")
    with scripted_stage(tmp_path, code.replace("return 1", body)) as stage:
        assert stage.rewards(*"abcd") == [1] * 4


def test_secrets_reach_the_environment_and_are_hidden_in_its_errors(tmp_path):
    code = "import os" + PLAIN.format("dataset = ['a']").replace(
        "return 1", "return int(os.environ['JUDGE_KEY'][int(text):])"
    )
    entry = write_files(tmp_path / "env", {"environment.py": code}) / "environment.py"
    spec = make_spec("grpo", id="x")
    task = make_task(spec.environment, PackageLayout(entry, [], []), False, {"JUDGE_KEY": "sesame-42"})
    right, failed = Stage(spec, task, RENDERER).play("7", "0")
    task.close()
    assert right.score.value == 42
    assert ("***" in failed.score.error, "sesame" in failed.score.error) == (True, False)


def test_pip_installs_for_the_environment_alone_even_over_our_own_libraries(tmp_path, monkeypatch):
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "FLASH_DATA_DIR": tmp_path / "data"}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("pydantic", "numpy"):
        write_wheel(tmp_path, name, 0.5)
    code = "import numpy, pydantic" + PLAIN.format("").replace("return 1", "return numpy.VERSION + pydantic.VERSION")
    with scripted_stage(tmp_path, code, FILES, pip=["pydantic==0.5", "numpy<1"]) as stage:
        assert stage.rewards("a") == [1]
    assert importlib.metadata.version("pydantic") != "0.5"
    with (
        pytest.raises(InputError, match=r"environment.pip: numpy>9 could not be installed"),
        scripted_stage(tmp_path, code, pip=["numpy>9"]),
    ):
        pass
