"""Whole runs of DPO and KTO on a tiny model."""

import pytest

from flash.core.wire import ADAPTER_FILES
from flash.engine.forward.reference_policy import ReferencePolicy
from flash.plan.catalog import MODELS
from flash.plan.estimate import estimated_profile
from flash.plan.fit import leanest_plan
from flash.plan.gpus import FALLBACK_GPU
from flash.plan.throughput import step_seconds
from flash.plan.work import Work
from tests.support.harness.attempts import Played, audited, told
from tests.support.harness.command import write_rows, write_spec
from tests.support.harness.tasks import make_spec


def write_preferences(folder, algorithm, good="yes", bad="nah", count=60):
    pairs = [{"prompt": f"item {number}", "chosen": good, "rejected": bad} for number in range(count)]
    marks = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    return write_rows(folder / "rows.jsonl", pairs if algorithm == "dpo" else marks)


def tables_for(file, model, algorithm, **train):
    train = {"eval_examples": 20, "batch_size": 16, "learning_rate": 1e-3} | train
    return {"model": str(model), "algorithm": algorithm, "environment": {"dataset": str(file)}, "train": train}


@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
def test_a_run_learns_resumes_to_the_same_weights_and_passes_its_audit(tiny_model, tmp_path, algorithm):
    tables = tables_for(write_preferences(tmp_path, algorithm), tiny_model, algorithm, max_steps=8)
    tables["environment"]["reward"] = "exact"
    whole = Played(tmp_path / "whole", tables)
    resumed = Played(tmp_path / "resumed", tables, stop_at=6)  # In a later epoch, whose steps mix the rows anew.
    weights = [(run.root / "step-8" / ADAPTER_FILES[1]).read_bytes() for run in (whole, resumed)]
    assert weights[0] == weights[1]
    assert whole.metrics[0]["margin"] == 0 < whole.metrics[-1]["margin"]
    verdict = whole.of("judged")[0].verdict
    assert verdict == resumed.of("judged")[0].verdict
    assert (verdict.metric, verdict.before, verdict.label) == ("preference_accuracy", 0.5, "better")
    assert [(suite.metric, suite.cases) for suite in verdict.suites] == [("suite exact", 20)]
    assert told(audited(resumed.root, tiny_model), "failed") == []


def test_the_reference_scores_each_pair_once(tiny_model, tmp_path, monkeypatch):
    scored = []
    passes = ReferencePolicy.passes
    monkeypatch.setattr(ReferencePolicy, "passes", lambda self, some: scored.extend(some) or passes(self, some))
    Played(tmp_path / "run", tables_for(write_preferences(tmp_path, "dpo"), tiny_model, "dpo", epochs=3, eval_every=4))
    answers = [tuple(sample.tokens) for sample in scored if len(sample.trained) == len("yes") + 1]
    assert len(answers) == len(set(answers)) == 120


def test_a_rate_too_low_to_teach_gives_no_gain(tiny_model, tmp_path):
    run = Played(
        tmp_path / "run", tables_for(write_preferences(tmp_path, "dpo"), tiny_model, "dpo", learning_rate=1e-7)
    )
    verdict = run.of("judged")[0].verdict
    assert verdict.preferences.margin > 0
    assert verdict.result == "no clear change"


def test_the_quote_counts_the_passes_that_only_score():
    shape = next(iter(MODELS.values()))
    specs = [make_spec(algorithm, dataset="d") for algorithm in ("sft", "dpo", "kto")]
    works = [Work(spec, estimated_profile(spec, shape, None)) for spec in specs]
    assert [work.scoring_passes for work in works] == [0, 1, 3]
    sft, dpo, kto = (step_seconds(work, leanest_plan(works[0]), FALLBACK_GPU) for work in works)
    assert sft < dpo < kto


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
def test_from_the_dry_run_to_a_deployment(flash, tiny_model, tmp_path, algorithm):
    write_preferences(tmp_path, algorithm, count=300)
    spec = write_spec(tmp_path, tiny_model, algorithm, {"dataset": "rows.jsonl", "reward": "exact"})
    shown = flash("train", spec, "--dry-run").stdout
    assert "⟦yes<|im_end|>⟧" in shown and "⟦nah<|im_end|>⟧" in shown and "learning_rate = " in shown
    assert flash.json("train", spec, "--cost", "--set=gpu.provider=runpod")["step_seconds"] > 0
    run = flash.train(spec, "--require-gain=0")
    assert run["verdict"]["label"] == "better"
    flash("runs", "audit", run["id"])
    assert "chosen_log_ratio" in flash("runs", "samples", run["id"], "--cases=better").stdout
    flash("models", "export", run["id"], "--to", tmp_path / "export")
    assert "preference_accuracy" in (tmp_path / "export" / "README.md").read_text()
    assert flash.json("models", "deploy", run["id"], f"--name={algorithm}")["state"] == "ready"
    (result,) = flash.json("env", "eval", algorithm, "--max-tokens=8")["suites"]
    (suite,) = run["verdict"]["suites"]
    assert (result["cases"], result["score"]) == (suite["cases"], suite["after"])
    flash("models", "undeploy", algorithm)


@pytest.mark.slow
def test_the_gate_refuses_a_gain_that_length_explains(flash, tiny_model, tmp_path):
    write_preferences(tmp_path, "dpo")
    start = flash.train(write_spec(tmp_path, tiny_model, "dpo", eval_examples=0, learning_rate=1e-3))
    write_preferences(tmp_path, "dpo", good="yes, yes, yes", bad="yes", count=200)
    spec = write_spec(tmp_path, tiny_model, "dpo", init_from_adapter=start["id"])
    result = flash("train", spec, "--require-gain=0", code=None)
    assert result.returncode and "better, but perhaps only by length" in result.stderr, result
    assert "from 0.5 to 1" in result.stdout  # The reference model has the starting adapter.


@pytest.mark.parametrize(
    ("asked", "answers", "label"),
    [
        (("REFUND", "thanks"), ("yes", "yes"), "better, but perhaps only by the prompts"),
        (("REFUND", "thanks"), ("nah", "yes"), "better"),
        (("item", "item"), ("nah", "yes"), "better"),
    ],
)
def test_marks_that_follow_only_the_prompts_do_not_pass(tiny_model, tmp_path, asked, answers, label):
    rows = [
        {"prompt": f"{number} {asked[number % 2]}", "completion": answers[number % 2], "label": number % 2 == 1}
        for number in range(200)
    ]
    tables = tables_for(write_rows(tmp_path / "rows.jsonl", rows), tiny_model, "kto", epochs=3)
    verdict = Played(tmp_path / "run", tables).of("judged")[0].verdict
    assert verdict.label == label
    assert bool(verdict.regressions) == (label != "better")
