"""A sweep's grid, the specs of its trials, its rungs and its quote."""

import pytest

from flash.core.errors import InputError
from flash.core.sweep import RungScore, Trial
from flash.core.wire import JobKind
from flash.plan.catalog import catalog_shape
from flash.plan.estimate import estimated_profile
from flash.plan.gpus import listed_offers
from flash.plan.halving import rungs_for, standing_of
from flash.plan.inference_jobs import job_quote
from flash.spec.jobs import stored_job
from flash.spec.loading import parse_grid
from flash.spec.sweep import SweepSpec
from flash.spec.validation import parse_spec

MODEL = "Qwen/Qwen3-0.6B"
RATES = "train.learning_rate=1e-5,3e-5,1e-4,3e-4,1e-3,3e-3"


def run_spec(algorithm="sft", **train):
    return parse_spec({"model": MODEL, "algorithm": algorithm, "environment": {"dataset": "rows.csv"}, "train": train})


def sweep(*over, **settings):
    return SweepSpec.of(run_spec(**settings), parse_grid(over))


@pytest.mark.parametrize(
    ("over", "settings", "message"),
    [
        (["model=a,b"], {}, "--over model: cannot be swept"),
        (["train.quantization=none,4bit"], {}, "--over train.quantization: cannot be swept"),
        (["environment.system=a,b"], {}, "--over environment.system: cannot be swept"),
        (["train.learning_rat=1e-4,1e-3"], {}, "unknown key.*train.learning_rate"),
        (["learning_rate=1e-4,1e-3"], {}, "unknown key.*train.learning_rate"),
        (["train.learning_rate=1e-4,0.0001"], {}, "0.0001 is given twice"),
        ([RATES, RATES], {}, "the key is given twice"),
        (["train.learning_rate=1e-4,,1e-3"], {}, "write KEY=A,B"),
        (["train.learning_rate"], {}, "write KEY=A,B"),
        (["train.learning_rate=1e-4"], {}, "one trial leaves nothing to choose"),
        (["train.learning_rate=1e-4,fast"], {}, '--over train.learning_rate: .* not "fast"'),
        (["train.learning_rate=1e-4,nan"], {}, "--over train.learning_rate: should be a finite number"),
        (["train.learning_rate=1e-4,3"], {}, "--over train.learning_rate: 3 would ruin the model"),
        ([RATES, "train.lora_rank=1,2,3,4,5,6"], {}, "36 trials, and a sweep takes at most 32"),
        (["train.beta=0.1,0.2"], {}, "--over train.beta: sft ignores this key"),
        (["train.lora_rank=4,8"], {"init_from_adapter": "run-0000abcd"}, "cannot be set with `init_from_adapter`"),
        (["train.epochs=1,2"], {"max_steps": 5}, "no effect beside train.max_steps"),
        (["train.temperature=0.5,1"], {"algorithm": "opd", "teacher_model": MODEL}, "could not be compared"),
        ([RATES], {"eval_examples": 0}, "a sweep needs cases"),
    ],
)
def test_a_grid_that_cannot_be_swept_is_refused_by_name(over, settings, message):
    with pytest.raises(InputError, match=message):
        sweep(*over, **settings)


@pytest.mark.parametrize(("written", "alphas"), [({}, [16, 64]), ({"lora_rank": 8, "lora_alpha": 64}, [64, 64])])
def test_alpha_follows_the_rank_unless_the_spec_has_its_own(written, alphas):
    stored = stored_job(JobKind.SWEEP, sweep("train.lora_rank=8,32", **written).to_tables())
    assert stored.train.lora_rank == 32
    assert [stored.trial_spec(values).train.lora_alpha for values in stored.points] == alphas


def test_each_trial_gets_its_own_default_rate_and_batch():
    spec = sweep("train.epochs=1,4")
    checked = spec.run_spec.with_derived({"learning_rate": 1e-3, "batch_size": 8, "max_context_tokens": 2000})
    trial = spec.with_run(checked).trial_spec({"train.epochs": 1})
    assert trial.undecided == ["learning_rate", "batch_size"]
    assert (trial.train.max_context_tokens, trial.train.derived) == (2000, ["max_context_tokens"])


def test_half_of_the_trials_go_twice_as_far():
    assert rungs_for(6) == [(6, 1 / 8), (3, 1 / 4), (2, 1 / 2), (1, 1)]
    assert rungs_for(2) == [(2, 1 / 2), (1, 1)]


@pytest.mark.parametrize(("metric", "leaders"), [("loss", ["a", "c"]), ("kl", ["a", "c"]), ("exact", ["b", "c"])])
def test_the_metrics_direction_decides_and_a_leader_that_diverges_makes_room(metric, leaders):
    scores = {"a": 0.1, "b": 0.3, "c": 0.2}
    trials = {run: Trial(run=run, values={}, scores=[RungScore(step=1, score=x)]) for run, x in scores.items()}
    standing = standing_of(list(trials.values()), metric, "loss")
    assert (standing.rung, [one.run for one in standing.contenders]) == (1, leaders)
    trials[leaders[0]].diverged = True
    assert {one.run for one in standing_of(list(trials.values()), metric, "loss").contenders} == scores.keys() - {
        leaders[0]
    }


@pytest.mark.parametrize(("objective", "leader"), [("loss", "b"), ("reward", "a")])
def test_the_training_objective_decides_between_equal_scores(objective, leader):
    recent = {"a": 2, "b": 1}
    trials = [Trial(run=run, values={}, scores=[RungScore(step=1, score=0, objective=x)]) for run, x in recent.items()]
    assert [one.run for one in standing_of(trials, "exact", objective).contenders] == [leader]


def test_a_sweep_is_quoted_for_the_steps_that_it_takes_and_one_set_up():
    def quote(spec):
        return job_quote(spec, estimated_profile(spec, catalog_shape(MODEL), None), listed_offers("runpod"))

    settings = {"max_steps": 8000, "max_examples": 32_000}
    gpu = {"gpu": run_spec().gpu.model_copy(update={"type": ["H100 SXM"]})}
    one = quote(run_spec(**settings).model_copy(update=gpu))
    six = quote(sweep(RATES, **settings).model_copy(update=gpu))
    assert six.steps == 3 * 1000 + 2000 + 4000 + 8000
    assert six.parts["setup"] == one.parts["setup"]
    assert six.parts["training"].seconds == pytest.approx(17 / 8 * one.parts["training"].seconds, rel=0.02)
    assert six.parts["evaluation"].seconds > 6 * one.parts["evaluation"].seconds
    assert six.caps.max_cost_usd > six.total_usd > one.total_usd
