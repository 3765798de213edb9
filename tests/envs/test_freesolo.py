"""Environments and evaluations that were written against the real `freesolo` package, or for its platform."""

import dataclasses
import json

import freesolo.datasets
import freesolo.environments
import pytest

import flash.envs
from flash.core.errors import InputError
from flash.envs.client import requirements
from tests.support.harness.scripted import scripted_stage
from tests.support.harness.tasks import write_wheel

SINGLE = """
from freesolo.datasets.records import load_task_examples
from freesolo.datasets.types import TaskExample
from freesolo.environments import EnvironmentSingleTurn, RewardMetric, RewardResult

class Echo(EnvironmentSingleTurn):
    def __init__(self, dataset_path, contract_path, bonus):
        self.dataset, self.bonus = load_task_examples(dataset_path), bonus
        assert open(contract_path).read() == "Echo it."

    def build_prompt_messages(self, example, prompt_text):
        return [{"role": "user", "content": f"Say {example.input}"}]

    def normalize_response_text(self, example, response_text):
        return response_text.lower()

    def score_response(self, example, response_text):
        assert isinstance(example, TaskExample)
        right = response_text == example.output
        return RewardResult(score=right + self.bonus, threshold=1, metrics=(RewardMetric("right", float(right)),))

def load_environment(*, dataset_path=None, contract_path=None, bonus=0, **_):
    return Echo(dataset_path, contract_path, bonus)
"""
MULTI = """
from freesolo.environments import EnvironmentEpisode, EnvironmentMultiTurn, EnvironmentStepResult, RewardResult

class Game(EnvironmentMultiTurn):
    tools = [{"its own": "business"}]

    def start_episode(self, example, prompt_text):
        assert (example.id, example.record["id"][:8]) == (None, "example_")
        return [{"role": "user", "content": example.input}]

    def max_episode_turns(self, example):
        return 3

    def step_episode(self, example, messages, assistant_response):
        if assistant_response == example.output:
            return EnvironmentStepResult(done=True)
        return EnvironmentStepResult(done=False, messages=({"role": "tool", "content": "No."},), metadata={"miss": 1})

    def score_episode(self, example, episode):
        assert isinstance(episode, EnvironmentEpisode)
        assert [turn.to_message()["content"] for turn in episode.turns][-1] in (episode.response_text, "No.")
        misses = len(episode.metadata.get("steps", ()))
        return RewardResult(score=(episode.response_text == example.output) - misses / 4)

def load_environment():
    return Game()
"""
FILES = {
    "dataset/train.jsonl": "\n".join(json.dumps({"input": word, "output": word}) for word in ("cat", "dog")),
    "TRAINING_CONTRACT.md": "Echo it.",
}
PLATFORM_SUITES = """
from flash.envs.evaluations import BaseEvalSuite, EvalCase, EvalResult

class Contains(BaseEvalSuite):
    def cases(self):
        return [EvalCase(word, word) for word in ("owl", "bee")]

class Graded(Contains):
    name = "graded"

    def __init__(self, environment):
        self.environment = environment

    def score(self, case, response):
        row = {"input": case.input, "output": case.expected}
        passed, score = self.environment.grade(response, row), self.environment.reward(response, row)
        return EvalResult(case.id, passed, score, response)

class Whole(Contains):
    name, grades_episodes = "whole", True

    def score(self, case, response, state):
        return len(state["turns"]) + (state["response_text"] == state["messages"][-1]["content"] == case.expected) / 2

def load_evaluations(environment=None):
    return [Contains(), Graded(environment), Whole()]
"""
SDK_SUITES = """
from environment import load_environment
from freesolo.datasets import TaskExample
from freesolo.environments import EnvironmentEvalSuite, EvalSuite, RewardResult

CASES = [TaskExample({}, word, output=word) for word in ("owl", "bee")]

class Length(EvalSuite):
    name = "length"

    def cases(self):
        return CASES

    def score(self, case, response_text):
        return RewardResult(len(response_text))

def load_evaluations():
    environment = load_environment(dataset_path="dataset/train.jsonl", contract_path="TRAINING_CONTRACT.md")
    return [Length(), EnvironmentEvalSuite(environment, CASES, name="echo")]
"""


def suite_scores(stage, *scripts):
    owls = {name: [row for row in rows if row.example.input == "owl"] for name, rows in stage.data.suites.items()}
    return {name: stage.rewards(*scripts, rows=rows) for name, rows in owls.items()}


@pytest.mark.parametrize(
    "name",
    ["RewardResult", "RewardMetric", "EnvironmentStepResult", "EnvironmentTurn", "EnvironmentEpisode", "TaskExample"],
)
def test_our_classes_have_the_sdks_fields(name):
    theirs = getattr(freesolo.environments, name, None) or getattr(freesolo.datasets, name)
    fields = [[(f.name, f.default) for f in dataclasses.fields(kind)] for kind in (getattr(flash.envs, name), theirs)]
    assert fields[0] == fields[1]


@pytest.mark.parametrize(
    "given", [{}, {"threshold": 0.7}, {"error": "x"}, {"success": False}, {"return_type": "binary"}, {"value": 9}]
)
def test_a_result_resolves_as_the_sdks_does(given):
    ours, theirs = (sdk.RewardResult(0.5, **given) for sdk in (flash.envs, freesolo.environments))
    assert (ours.resolved_success(), ours.resolved_value()) == (theirs.resolved_success(), theirs.resolved_value())


def test_rows_load_as_the_sdks_do(tmp_path):
    rows = [{"input": " a ", "output": 3, "metadata": "no"}, "b", {"input": {"e": [1]}, "metadata": {"k": 1}}]
    path = tmp_path / "rows.jsonl"
    path.write_text("\n\n".join(map(json.dumps, rows)))
    ours, theirs = (
        [(e.input, e.id, e.metadata, e.output) for e in sdk.load_dataset(path).examples]
        for sdk in (flash.envs, freesolo.datasets)
    )
    assert ours == theirs


def test_a_single_turn_environment_with_the_sdks_suites(tmp_path):
    with scripted_stage(tmp_path, SINGLE, FILES | {"evaluations.py": SDK_SUITES}, params={"bonus": 0.25}) as stage:
        example = stage.task.train[0]
        assert [message["content"] for message in example.prompt + example.answer] == ["Echo it.", "Say cat", "cat"]
        assert stage.rewards("CAT", "dog") == [1.25, 0.25]
        assert suite_scores(stage, "OWL", "no") == {"length": [3, 2], "echo": [1, 0]}
        assert stage.data.suites["echo"][0].example.prompt[1]["content"].startswith("Say ")


def test_an_answer_is_normalized_once_under_an_overridden_score_responses(tmp_path):
    override = "[1:]\n\n    def score_responses(self, *given):\n        return super().score_responses(*given)"
    with scripted_stage(tmp_path, SINGLE.replace(".lower()", override), FILES) as stage:
        assert stage.rewards("_cat", "__cat") == [1, 0]


def test_a_lone_sdk_suite_around_the_given_environment_and_a_score_with_an_error(tmp_path):
    suite = (
        SDK_SUITES.partition("def load_ev")[0]
        + "load_evaluations = lambda environment: EnvironmentEvalSuite(environment, CASES, name='x')"
    )
    code = SINGLE.replace("threshold=1,", "error=None if right else 'wrong',")
    with scripted_stage(tmp_path, code, FILES | {"evaluations.py": suite}) as stage:
        assert (suite_scores(stage, "owl", "no"), stage.rewards("no")) == ({"x": [1, 0]}, [0])


def test_a_multi_turn_environment_with_the_platforms_suites(tmp_path):
    with scripted_stage(tmp_path, MULTI, FILES | {"evaluations.py": PLATFORM_SUITES}) as stage:
        assert stage.rewards(["cat"], ["cow", "cat"], ["a", "b", "c"]) == [1, 0.75, -0.75]
        scores = suite_scores(stage, ["owl"], ["an owl", "owl"])
    assert scores == {"evaluation": [1, 1], "graded": [1, -0.25], "whole": [1.5, 3.5]}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("EVALUATIONS = []", "must offer a list of suites"),
        (PLATFORM_SUITES.replace('"graded"', '"whole"'), "two suites are named `whole`"),
        (PLATFORM_SUITES.replace("EvalCase(word, word)", "word"), "must return a list of EvalCase"),
    ],
)
def test_a_broken_evaluations_file_says_why(tmp_path, code, message):
    with pytest.raises(InputError, match=message), scripted_stage(tmp_path, MULTI, FILES | {"evaluations.py": code}):
        pass


def test_the_sdk_is_installed_for_an_environment_that_imports_it(tmp_path, monkeypatch):
    monkeypatch.setattr(requirements, "find_spec", lambda name: None)
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "FLASH_DATA_DIR": tmp_path / "data"}.items():
        monkeypatch.setenv(name, str(value))
    write_wheel(tmp_path, "freesolo", "0.4.9")
    assert requirements.install([], tmp_path) is None
    (tmp_path / "environment.py").write_text(MULTI)
    assert (requirements.install([], tmp_path) / "freesolo-0.4.9.dist-info").is_dir()
