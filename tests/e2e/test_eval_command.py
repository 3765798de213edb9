"""`flash eval`, from the command to its workers."""

import json

import pytest

from tests.support.fakes.chat_api import FakeChatApi, completion
from tests.support.harness.command import Flash, write_rows, write_spec

KEY = "sk-for-the-first-api-alone"
ENVIRONMENT = """
import os
from flash.envs import EnvironmentSingleTurn

class Letters(EnvironmentSingleTurn):
    def score_response(self, example, text):
        assert "FIRST_KEY" not in os.environ
        return sum(letter in "ab" for letter in text[:4]) / 4 * (1 + len(example.input) % 3) / 3

def load_environment():
    return Letters()
"""


@pytest.mark.slow
def test_it_gives_a_runs_own_verdict_beside_two_apis(tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"{n**5:x} {n**7:o}", "output": "abab"} for n in range(20, 80)])
    (tmp_path / "environment.py").write_text(ENVIRONMENT)
    environment = {"id": "environment.py", "dataset": "rows.jsonl"}
    train = {"max_steps": 8, "learning_rate": 0.01, "eval_examples": 12, "max_completion_tokens": 6}
    spec = write_spec(tmp_path, tiny_model, environment=environment, **train)
    with (
        FakeChatApi(lambda _: completion(f"abab {KEY}")) as first,
        FakeChatApi(lambda _: completion("none")) as second,
        Flash(tmp_path / "data", FIRST_KEY=KEY) as flash,
    ):
        run = flash.train(spec)
        models = [str(tiny_model), run["id"], f"good@{first.url}", f"bad@{second.url}"]
        options = [f"--api-key-env={first.url}=FIRST_KEY", f"--price={models[2]}=2,10"]
        found = flash.json("eval", spec, *(f"--model={one}" for one in models), *options)

        verdict = run["verdict"]
        start, end, good, bad = found["models"]
        assert verdict["before"] != verdict["after"]
        assert (found["metric"], found["cases"]) == (verdict["metric"], verdict["cases"])
        assert (start["score"], end["score"]) == (verdict["before"], verdict["after"])
        checks = {"label": "better (12 cut off)", "caveats": [], "regressions": []}
        assert found["pairs"][0] == {"a": models[0], "b": models[1]} | checks | {
            key: pytest.approx(verdict[key]) for key in ("gain", "low", "high", "result")
        }
        assert [one["model"] for one in found["models"]] == models and len(found["pairs"]) == 6
        assert good["score"] > bad["score"] == 0
        assert all(one["latency_seconds"] > 0 and not one["unscored"] for one in found["models"])
        assert good["cost_usd"] == pytest.approx(found["cost_usd"]) == pytest.approx(12 * 300 / 1e6)

        assert {key for key, _ in first.seen} == {f"Bearer {KEY}"} and {key for key, _ in second.seen} == {None}
        cases = flash.cases(found)
        assert [case["outcomes"][models[2]]["answer"] for case in cases] == ["abab ***"] * 12
        assert KEY not in json.dumps(found)

        # Twice the cases: half of them are among the run's training rows.
        more = flash.json("eval", spec, f"--model={run['id']}", "--set=train.eval_examples=24", "--cost")
        assert more["assumptions"][0].startswith("12 prompts")
