"""`flash env eval`'s episodes, with a real environment process and a stand-in for the endpoint."""

from types import SimpleNamespace

import pytest

from flash.cli.evaluation import DeploymentEvaluation
from flash.core.errors import InputError
from flash.train.rollouts import episode_loop
from tests.support.harness.scripted import scripted_stage

CROWD = """
import pathlib
from flash.envs import EnvironmentSingleTurn

class Crowd(EnvironmentSingleTurn):
    '''Scores each answer with the number of cases that are under way.'''
    dataset = [{"input": f"item {number}"} for number in range(20)]
    open = set()

    def build_prompt_messages(self, example, prompt_text):
        if self.flag.exists():
            self.open.add(example.input)
        return [{"role": "user", "content": example.input}]

    def score_response(self, example, text):
        self.open.remove(example.input)
        return len(self.open) + 1

def load_environment(flag):
    crowd = Crowd()
    crowd.flag = pathlib.Path(flag)
    return crowd
"""


def scored(folder, chat, concurrency):
    client = SimpleNamespace(run=lambda _: None, chat=chat)
    evaluation = DeploymentEvaluation(
        client, SimpleNamespace(id="id", model="model", checkpoint="run/step-1"), {}, concurrency
    )
    with scripted_stage(folder, CROWD, params={"flag": str(folder / "counting")}) as stage:
        cases = stage.task.train  # Reading them builds their prompts too.
        (folder / "counting").touch()
        evaluation._task = stage.task
        return evaluation._score("held-out", cases)


@pytest.mark.parametrize("concurrency", [1, 3])
def test_no_more_cases_are_under_way_than_concurrency_allows(tmp_path, concurrency):
    def answer(*_, **__):
        choice = {"message": {"content": "a"}, "token_ids": [1], "finish_reason": "stop"}
        return {"choices": [choice | {"raw_text": "a", "bad_call": None}]}

    scores = [case["score"] for case in scored(tmp_path, answer, concurrency)["results"]]
    assert len(scores) == 20 and 1 <= min(scores) <= max(scores) <= concurrency


def test_a_long_run_of_failures_still_ends_in_a_result(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise InputError("too long")

    monkeypatch.setattr(episode_loop, "SLOW_SECONDS", 0)
    assert scored(tmp_path, refuse, 1)["errors"] == 20
