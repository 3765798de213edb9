"""A reward that would overflow a sum, a variance or float32 is refused in plain words, as one that is not finite is."""

from types import SimpleNamespace

import pytest

from flash.core.errors import ScoringError
from flash.core.events import Stepped
from flash.envs.server.rewards import LARGEST_REWARD, checked
from flash.train.loop import run_attempt
from flash.train.reporter import Reporter
from tests.support.harness.tasks import write_files
from tests.support.harness.torchrun import lay_out

ENVIRONMENT = """
class Huge:
    dataset = [{"input": f"item {number}", "output": "ok"} for number in range(12)]

    def __init__(self, size):
        self.size = size

    def score_response(self, example, text):
        return self.size * (1 if sum(map(ord, text)) % 2 else -1)

def load_environment(size):
    return Huge(size)
"""


def train(folder, model, size):
    code = write_files(folder / "code", {"environment.py": ENVIRONMENT})
    spec = {
        "model": str(model),
        "algorithm": "grpo",
        "environment": {"id": str(code / "environment.py"), "params": {"size": size}},
        "train": {"max_steps": 2, "prompts_per_step": 2, "max_completion_tokens": 4, "eval_examples": 4},
    }
    events = []
    run_attempt(lay_out(folder / "work", spec), "cpu", Reporter(events.append), lambda: False)
    return events


@pytest.mark.parametrize("reward", [1e308, -1e308, 1e155, 4e38, 2e19, 10**400])
def test_it_is_no_score_and_the_error_names_the_limit(reward):
    value, error, *_ = checked(reward, "score_response")
    assert value is None and "between -1e12 and 1e12" in error
    by_turn = SimpleNamespace(score=1, metadata={"per_turn_rewards": [reward]})
    assert checked(by_turn, "score_episode", turns=1)[2] == []


def test_a_run_ends_with_that_error(tiny_model, tmp_path):
    with pytest.raises(ScoringError, match="between -1e12 and 1e12"):
        train(tmp_path, tiny_model, 1e308)


def test_the_largest_that_is_allowed_trains_and_is_judged(tiny_model, tmp_path):
    events = train(tmp_path, tiny_model, LARGEST_REWARD)
    assert [event.metrics["grad_norm"] > 0 for event in events if isinstance(event, Stepped)] == [True, True]
    assert "judged" in [event.kind for event in events]
