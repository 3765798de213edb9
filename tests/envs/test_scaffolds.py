"""What `flash env setup` writes passes its checks and trains, here in the test's own process."""

import gzip
import json
from datetime import UTC, datetime

import pytest

from flash.cli.preflight.environment import check_in_place
from flash.common.workspace import Workspace
from flash.core.states import Reason
from flash.core.wire import EPISODES_FILE, Assignment
from flash.envs.packaging.package import pack
from flash.envs.scaffolds import scaffold
from flash.spec.loading import load_spec
from flash.train.loop import run_attempt
from flash.train.reporter import Reporter
from tests.support.harness.tasks import write_files

SUITE = """
from flash.envs.evaluations import BaseEvalSuite, EvalCase

class Long(BaseEvalSuite):
    def cases(self):
        return [EvalCase(f"What is {n} times 1?", metadata={"product": n}) for n in range(3)]

    def score(self, case, response):
        return len(response)

EVALUATIONS = [Long()]
"""


def train(spec_file, model, *overrides):
    """The events of one attempt, by kind, and its folder."""
    short = ["train.max_steps=2", "train.eval_examples=4", f"model={model}"]
    spec = load_spec(spec_file, overrides=[*short, *overrides])
    events = []
    root = spec_file.parents[1] / f"run-{spec.algorithm}"
    root.mkdir()
    workspace = Workspace(root)
    pack(spec.environment, workspace.package)
    nothing = {"package": "0" * 64, "resume": None, "init": None, "teacher": None}
    assignment = Assignment(run="run", submitted_at=datetime.now(UTC), spec=spec.to_tables(), **nothing)
    workspace.assignment.write_text(assignment.model_dump_json())
    assert run_attempt(workspace, "cpu", Reporter(events.append), lambda: False) is Reason.COMPLETED
    return {kind: [event for event in events if event.kind == kind] for kind in ("stepped", "judged")}, workspace


@pytest.mark.parametrize("reasoning", [False, True])
@pytest.mark.parametrize("kind", ["single_turn", "multi_turn", "tools"])
def test_each_scaffold_passes_its_checks_and_trains(tmp_path, tiny_model, kind, reasoning):
    folder = write_files(tmp_path / "env", scaffold(kind, reasoning, project='a "b"\n'))
    report = check_in_place(load_spec(folder / "grpo.toml").environment, "grpo", folder)
    assert (report.problems, report.reference_reward) == ([], 1)
    events, _ = train(folder / "spec.toml", tiny_model, "train.max_completion_tokens=40")
    assert all(step.metrics["grad_norm"] > 0 for step in events["stepped"])
    assert events["judged"][0].verdict.cases == 4

    events, workspace = train(folder / "grpo.toml", tiny_model, "train.max_completion_tokens=6", "train.group_size=2")
    assert [step.metrics["reward_failures"] for step in events["stepped"]] == [0, 0]
    with gzip.open(workspace.checkpoint(2) / EPISODES_FILE) as lines:
        episodes = list(map(json.loads, lines))
    assert (len(episodes), max(len(episode["turns"]) for episode in episodes)) == (16, 3 if kind == "multi_turn" else 1)


def test_opd_plays_an_environment_and_suites_get_verdicts_of_their_own(tmp_path, tiny_model):
    folder = write_files(tmp_path / "env", scaffold("tools", False, None) | {"evaluations.py": SUITE})
    opd = ["algorithm=opd", f"train.teacher_model={tiny_model}", "train.group_size=1", "train.max_completion_tokens=6"]
    events, _ = train(folder / "grpo.toml", tiny_model, *opd)
    verdict = events["judged"][0].verdict
    assert [(one.metric, one.cases) for one in (verdict, *verdict.suites)] == [("reward", 4), ("suite evaluation", 3)]
    assert verdict.suites[0].before > 0
    assert events["stepped"][0].metrics["kl"] == pytest.approx(0, abs=1e-4), "the teacher is the student"


def test_setup_never_replaces_a_users_file(flash, tmp_path):
    written = flash.json("env", "setup", tmp_path, "--multi-turn", "-y")["files"]
    assert all((tmp_path / name).is_file() for name in written)
    (tmp_path / "spec.toml").unlink()
    (tmp_path / "environment.py").write_text("mine")
    assert "nothing was written" in flash("env", "setup", tmp_path, "--multi-turn", code=1).stderr
    assert ((tmp_path / "environment.py").read_text(), (tmp_path / "spec.toml").exists()) == ("mine", False)
