"""Each family takes steps of each algorithm through `flash train`, and PEFT reads its export as the trainer did."""

import json

import pytest
from typer.testing import CliRunner

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.cli.main import app
from flash.core.errors import InputError
from tests.support.harness.command import write_rows, write_spec
from tests.support.matrices import by_family
from tests.support.models.families import LOOPED, in_peft, plain_logprobs, write_family
from tests.train.test_spec_keys import attempt

pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
FAMILIES = ["qwen3_5", "qwen3_moe", "llama", "gemma2", *LOOPED]
ROWS = [{"input": f"item {number}", "output": f"it is {number}"} for number in range(8)]
# A random model's free text is garbled, and OPD would leave it out.
SAMPLING = {"prompts_per_step": 2, "max_completion_tokens": 8, "structured_outputs": {"regex": "[ef] [a-d]{2}"}}


@pytest.fixture
def command(flash):
    """In this process, which spares each call the seconds of its imports."""

    def call(*arguments):
        result = CliRunner(env=flash.variables).invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return call


@pytest.mark.parametrize("family", by_family(FAMILIES, quick=["qwen3_5"], slow=["qwen3_moe"]))
def test_sft_then_grpo_then_opd(command, flash, tmp_path, family):
    model = write_family(tmp_path / "model", family)
    common = {"max_steps": 2, "learning_rate": 1e-2}
    write_rows(tmp_path / "rows.jsonl", ROWS)
    cases = [{"input": f"case {x}", "output": f"it is {x}"} for x in "ab"]
    write_rows(tmp_path / "cases.jsonl", cases)
    environment = {"dataset": "rows.jsonl", "eval_dataset": "cases.jsonl"}
    sft = command("train", write_spec(tmp_path, model, "sft", environment, batch_size=4, **common))

    write_rows(tmp_path / "rows.jsonl", [row | {"output": "e"} for row in ROWS])
    common |= SAMPLING | {"eval_examples": 0, "learning_rate": 1e-3}  # So that the second step has some left to learn.
    loops = {"loop_weighting": "progressive"} if family in LOOPED else {}
    rewarded = {"dataset": "rows.jsonl", "reward": "contains"}
    grpo = command("train", write_spec(tmp_path, model, "grpo", rewarded, **common, **loops))
    opd = command("train", write_spec(tmp_path, model, "opd", teacher_model=f"{sft['id']}/step-2", **common))
    for run in (sft, grpo, opd):
        metrics = command("runs", "metrics", run["id"])
        assert [step["grad_norm"] > 0 and step.get("sampler_gap", 0) < 1e-4 for step in metrics] == [True, True]

    command("models", "export", sft["id"], "--to", tmp_path / "adapter", "--no-check")
    exported = in_peft(model, tmp_path / "adapter")
    assert bool(exported.peft_config["default"].target_parameters) == (family == "qwen3_moe")
    renderer = Renderer.load(ModelSource(str(model)))
    for row, case in zip(cases, flash.cases(sft), strict=True):
        messages = [{"role": "user", "content": row["input"]}, {"role": "assistant", "content": row["output"]}]
        logprobs = plain_logprobs(exported, *renderer.samples(messages))
        assert -sum(logprobs) / len(logprobs) == pytest.approx(case["after"]["score"], abs=1e-4)
        assert case["after"]["score"] < case["before"]["score"] - 0.01


def test_loop_weighting_changes_a_runs_update_and_needs_loops(tmp_path, tiny_model):
    model = write_family(tmp_path / "model", "ouro")
    norms = set()
    for weighting in ("final", "uniform", "progressive"):
        folder = tmp_path / weighting
        folder.mkdir()
        metrics, _ = attempt(folder, model, max_steps=1, loop_weighting=weighting, **SAMPLING)
        norms.add(round(metrics[0]["grad_norm"], 5))
    assert len(norms) == 3
    with pytest.raises(InputError, match="loop_weighting is for looped models"):
        attempt(tmp_path, tiny_model, loop_weighting="uniform")
