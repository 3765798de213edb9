"""`flash sweep`, from the command to its worker."""

import json

from flash.core.wire import ADAPTER_FILES
from tests.support.harness.command import write_spec

ENVIRONMENT = """
from flash.envs import EnvironmentSingleTurn

class Letters(EnvironmentSingleTurn):
    dataset = [{"input": f"{n**5:x} {n**7:o}", "output": "abab"} for n in range(20, 80)]

    def score_response(self, example, text):
        return sum(letter in "ab" for letter in text[:4]) / 4

def load_environment():
    return Letters()
"""


def test_the_winner_has_the_only_verdict_and_is_a_run_like_any_other(flash, tiny_model, tmp_path):
    (tmp_path / "environment.py").write_text(ENVIRONMENT)
    train = {"max_steps": 16, "batch_size": 4, "eval_examples": 6, "max_completion_tokens": 6}
    spec = write_spec(tmp_path, tiny_model, environment={"id": "environment.py"}, **train)
    done = flash("sweep", spec, "--over=train.learning_rate=1e-6,2e-2,1e-5", "--json")
    found = json.loads(done.stdout)

    _, fast, slow = trials = found["trials"]
    assert [one["values"] for one in trials] == [{"train.learning_rate": rate} for rate in (1e-6, 2e-2, 1e-5)]
    assert [one["stopped_at"] for one in trials] == [4, None, 8]
    assert (found["best"], found["cost_usd"], len(found["attempts"])) == (fast["run"], 0, 1)
    assert fast["score"] > slow["score"] and found["verdict"]["gain"] > 0
    assert "/28" in done.stderr  # Its progress counts the steps of all trials.

    runs = {run["id"]: run for run in flash.json("runs", "list")}
    assert [runs[one["run"]]["verdict"] for one in trials] == [None, found["verdict"], None]
    assert [one["step"] for one in flash.json("runs", "metrics", slow["run"])] == list(range(1, 9))
    assert "stopped at step 8" in flash("runs", "status", found["id"]).stdout
    assert (flash.export(found["best"], tmp_path / "adapter") / ADAPTER_FILES[1]).is_file()
    assert flash.json("runs", "audit", found["best"], "--strict")["ok"]
