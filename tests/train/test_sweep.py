"""Sweeps in this process: the winner is the very run of its values, whatever the algorithm or the interruption."""

import gc
import shutil
from datetime import UTC, datetime

import pytest

from flash.common.workspace import Workspace
from flash.core.errors import InputError
from flash.core.events import unwrapped
from flash.core.states import Reason
from flash.core.sweep import Sweep, Trial
from flash.core.wire import ADAPTER_FILES, Assignment, Checkpoint, JobKind, TrialAssignment
from flash.engine.model.policy import Policy
from flash.envs.packaging.package import pack
from flash.spec.sweep import SweepSpec
from flash.spec.validation import parse_spec
from flash.train import components
from flash.train.reporter import Reporter
from flash.train.sweep.loop import run_sweep
from flash.train.trainer import DivergedError, Trainer
from tests.support.harness.attempts import ROLLOUTS, Played, tables_for
from tests.support.harness.command import write_rows
from tests.support.models.tiny import write_model

RATES = {"train.learning_rate": [1e-5, 1e-2, 1e-3]}
INPUTS = [f"{number**5:x} {number**7:o}" for number in range(20, 80)]


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """A trainer has frozen its libraries' objects. Here, each turn would walk through them all."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


class Swept:
    """Stands in for the worker and the server: it keeps what was reported, and lays the next attempt out from that."""

    def __init__(self, folder, tables, over):
        self.folder = folder
        self.spec = SweepSpec.of(parse_spec(tables), over)
        self.sweep = Sweep(trials=[Trial(run=str(n), values=values) for n, values in enumerate(self.spec.points)])
        self.events = []
        self._saved = {}

    def attempt(self, stop_after=None):
        workspace = Workspace(self.folder / f"attempt-{len(self.events)}")
        workspace.root.mkdir()
        pack(self.spec.environment, workspace.package)
        trials = [self._lay_out(trial, workspace.trial(trial.run)) for trial in self.sweep.trials]
        job = {"kind": JobKind.SWEEP, "spec": self.spec.to_tables(), "sweep": self.sweep, "trials": trials}
        assignment = Assignment(run="sweep", submitted_at=datetime.now(UTC), package="0" * 64, **job)
        workspace.assignment.write_text(assignment.model_dump_json())

        def hear(told):
            run, event = unwrapped(told)
            self.events.append((run, event))
            if event.kind == "ranked":
                self.sweep = event.sweep
            if event.kind == "saved":
                self._saved[run] = event.step, workspace.trial(run).checkpoint(event.step)

        return run_sweep(workspace, "cpu", Reporter(hear), lambda: len(self.of("stepped")) == stop_after)

    def of(self, kind):
        return [(run, event) for run, event in self.events if event.kind == kind]

    def assert_the_winner_is_its_own_full_run(self):
        winner = self.sweep.trials[int(self.sweep.best)]
        alone = Played(self.folder / "alone", self.spec.trial_spec(winner.values).to_tables())
        last = [event for run, event in self.of("saved") if run == winner.run][-1]
        assert last.final and last.files[ADAPTER_FILES[1]] == alone.of("saved")[-1].files[ADAPTER_FILES[1]]
        ((judged_run, judged),) = self.of("judged")
        assert (judged_run, judged.verdict) == (winner.run, alone.of("judged")[0].verdict)

    def _lay_out(self, trial, workspace):
        assigned = TrialAssignment(run=trial.run, spec=self.spec.trial_spec(trial.values).to_tables())
        if trial.run in self._saved:
            step, folder = self._saved[trial.run]
            shutil.copytree(folder, workspace.resume)
            known = {"final": False, "model": self.spec.model, "revision": None, "files": {}}
            assigned.resume = Checkpoint(id=trial.run, step=step, created_at=datetime.now(UTC), **known)
        return assigned


def tables_of(folder, model, algorithm="sft", **train):
    if algorithm == "grpo":
        return tables_for(folder, model, eval_examples=4, **train)
    rows = [{"input": text, "output": "abab"} for text in INPUTS]
    if algorithm == "dpo":
        rows = [{"prompt": text, "chosen": "abab", "rejected": "zz"} for text in INPUTS]
    if algorithm == "kto":
        rows = [{"prompt": x, "completion": y, "label": y == "abab"} for x in INPUTS for y in ("abab", "zz")]
    usual = {"batch_size": 4}
    if algorithm == "opd":
        usual = ROLLOUTS | {"teacher_model": str(write_model(folder / "teacher", seed=1))}
    environment = {"dataset": str(write_rows(folder / "rows.jsonl", rows))}
    train = usual | {"max_steps": 4, "eval_examples": 4} | train
    return {"model": str(model), "algorithm": algorithm, "environment": environment, "train": train}


def count_calls(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: calls.append(name) or original(*args, **named))
    return calls


@pytest.mark.parametrize(
    ("algorithm", "over", "metric"),
    [
        ("sft", {"train.lora_rank": [4, 8], "train.batch_size": [2, 4]}, "loss"),
        ("grpo", RATES, "reward"),
        ("opd", RATES, "kl"),
        ("dpo", {"train.beta": [0.1, 1], "train.lora_rank": [2, 4]}, "preference_accuracy"),
        ("kto", RATES, "preference_accuracy"),
    ],
)
def test_the_winner_is_the_full_run_of_its_values(algorithm, over, metric, tiny_model, tmp_path, monkeypatch):
    swept = Swept(tmp_path, tables_of(tmp_path, tiny_model, algorithm), over)
    loads = count_calls(monkeypatch, Policy, "load")
    samplers = count_calls(monkeypatch, components, "open_sampler")
    assert swept.attempt() is Reason.COMPLETED
    assert (len(loads), len(samplers)) == (1 + (algorithm == "opd"), algorithm in ("grpo", "opd"))
    assert swept.sweep.metric == metric
    stops = sorted(trial.stopped_at for trial in swept.sweep.trials if trial.run != swept.sweep.best)
    assert stops == [1] * (len(stops) - 1) + [2]
    assert len(swept.of("stepped")) == swept.sweep.steps == sum(stops) + 4
    swept.assert_the_winner_is_its_own_full_run()


def test_a_stopped_sweep_takes_no_step_twice(tiny_model, tmp_path):
    swept = Swept(tmp_path, tables_of(tmp_path, tiny_model, max_steps=8), RATES)
    assert [swept.attempt(stop_after=steps) for steps in (3, 8)] == [Reason.CANCELLED] * 2
    assert swept.attempt() is Reason.COMPLETED
    assert [(int(run), event.step) for run, event in swept.of("stepped")] == [
        *((trial, step) for trial in (0, 1, 2) for step in (1, 2)),
        *((trial, step) for trial in (1, 2) for step in (3, 4)),
        *((1, step) for step in (5, 6, 7, 8)),
    ]
    swept.assert_the_winner_is_its_own_full_run()


def test_a_trial_whose_weights_overflow_loses_and_harms_no_other(tiny_model, tmp_path):
    tables = tables_of(tmp_path, tiny_model, max_steps=12)
    swept = Swept(tmp_path, tables, {"train.weight_decay": [1e38, 0]})
    assert swept.attempt() is Reason.COMPLETED
    assert [(trial.diverged, trial.score is None) for trial in swept.sweep.trials] == [(True, True), (False, False)]
    swept.assert_the_winner_is_its_own_full_run()

    (tmp_path / "hopeless").mkdir()
    with pytest.raises(InputError, match="every trial diverged"):
        Swept(tmp_path / "hopeless", tables, {"train.weight_decay": [1e38, 1e37]}).attempt()


def test_the_runner_up_wins_if_the_last_one_left_diverges(tiny_model, tmp_path, monkeypatch):
    step = Trainer.step

    def diverging(trainer, number, *rows):
        if number == 4 and trainer._spec.train.learning_rate == 1e-2:
            raise DivergedError("no finite gradient")
        return step(trainer, number, *rows)

    monkeypatch.setattr(Trainer, "step", diverging)
    swept = Swept(tmp_path, tables_of(tmp_path, tiny_model), RATES)
    assert swept.attempt() is Reason.COMPLETED
    assert [(one.diverged, one.stopped_at) for one in swept.sweep.trials] == [(False, 2), (True, 3), (False, None)]
    swept.assert_the_winner_is_its_own_full_run()
