"""`flash env eval`'s episodes, with a real environment process and a stand-in for the endpoint."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from flash.cli.evaluation import DeploymentEvaluation
from flash.core.errors import CapError, InputError
from flash.core.quote import Caps
from flash.train.rollouts import episode_loop
from tests.support.fakes.judge import FakeJudge
from tests.support.harness.control_plane import tar_gz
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


@pytest.mark.parametrize("cap", [0.001, None])
def test_a_judge_is_held_to_the_runs_cost_cap(cap):
    package = tar_gz({"train/rows.csv": b"input\na\n", "eval/cases.csv": b"input\nb\n"})
    deployment = SimpleNamespace(id="id", model="model", checkpoint="run/step-1", package="digest")
    with FakeJudge() as server:
        judge = server.table(input_usd_per_million=100, output_usd_per_million=100)
        environment = {"dataset": "rows.csv", "eval_dataset": "cases.csv", "reward": "judge", "judge": judge}
        spec = {"model": "a/b", "algorithm": "grpo", "environment": environment}
        client = SimpleNamespace(
            run=lambda _: SimpleNamespace(spec=spec, caps=Caps(max_cost_usd=cap), verdict_files={}),
            download=lambda _, file: file.write_bytes(package),
            chat=lambda *_, **__: {"choices": [{"message": {"content": "a"}}]},
        )
        with pytest.raises(CapError, match="--max-cases") if cap else nullcontext():
            DeploymentEvaluation(client, deployment, {}, 1).run([], None, None, 1)
        assert len(server.calls) == (0 if cap else 1)
