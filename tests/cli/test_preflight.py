"""What a dry run refuses and a quote says, so that no machine is rented to find it out."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from flash.cli.main import app
from flash.core.errors import InputError
from reference.templates import shipped_renderer
from tests.e2e.test_vision_runs import PEEKING
from tests.support.harness.command import EXAMPLES, write_rows, write_spec
from tests.support.models.families import write_family
from tests.support.models.tiny import write_model

REWARDED = {"dataset": "rows.jsonl", "reward": "contains"}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}


def dry_run(flash, spec, *options):
    arguments = ["train", str(spec), *(options or ["--dry-run"])]
    result = CliRunner(env=flash.variables).invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return " ".join(result.output.split())


@pytest.mark.parametrize(
    ("row", "train", "cause"),
    [
        ({}, {"precision": "fp8"}, "needs an Ada or later GPU.* would train on a CPU"),
        ({}, {"loop_weighting": "uniform"}, "loop_weighting is for looped models"),
        ({}, {"structured_outputs": {"regex": "(?<=a)b"}}, "structured_outputs cannot be enforced"),
        ({"tools": [TOOL]}, {"structured_outputs": {"regex": "a"}}, r"rows\.jsonl line 1: .* could never call"),
    ],
)
def test_a_key_that_cannot_act_is_refused(flash, tiny_model, tmp_path, row, train, cause):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {x}", "output": f"it is {x}"} | row for x in range(8)])
    with pytest.raises(InputError, match=cause):
        dry_run(flash, write_spec(tmp_path, tiny_model, "grpo", REWARDED, **train))


def test_a_template_that_fails_a_round_trip_is_refused_only_for_rows_that_need_it(flash, tmp_path):
    tokenizer = shipped_renderer("muse_spark").tokenizer
    model = write_model(tmp_path / "muse", tokenizer=tokenizer, vocab_size=len(tokenizer))
    spec = write_spec(tmp_path, model, "sft", {"dataset": "rows.jsonl"})
    rows = [{"input": f"item {x}", "output": f"it is {x}"} for x in range(8)]
    write_rows(tmp_path / "rows.jsonl", rows)
    assert "training rows" in dry_run(flash, spec)
    write_rows(tmp_path / "rows.jsonl", [row | {"tools": [TOOL]} for row in rows])
    with pytest.raises(InputError, match=r"line 1: the chat template of `.*muse` fails a round trip of tool calls"):
        dry_run(flash, spec)


def test_weights_that_were_cut_short_are_refused(flash, tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged or incomplete"):
        dry_run(flash, write_spec(tmp_path, weights.parent, "sft", {"dataset": "rows.jsonl"}))


def test_an_environments_tools_do_not_go_with_a_form_either(flash, tiny_model, tmp_path):
    environment = {"id": str(EXAMPLES / "tools/environment.py")}
    with pytest.raises(InputError, match="could never call"):
        dry_run(flash, write_spec(tmp_path, tiny_model, "grpo", environment, structured_outputs={"regex": "a"}))


def test_the_quote_of_an_unknown_architecture_says_that_it_is_priced_at_the_slow_path(flash, tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {x}", "output": f"it is {x}"} for x in range(8)])
    known, unknown = (
        dry_run(flash, write_spec(tmp_path, model), "--cost", "--set=gpu.type=H100")
        for model in (tiny_model, write_family(tmp_path / "model", "granite"))
    )
    assert (
        "priced at one sequence at a time" in unknown
        and "tests sequence packing" in unknown
        and "tests sequence packing" not in known
    )


def test_a_looped_models_config_is_read_without_the_engine_or_its_own_code(tmp_path):
    """In a new process: this one has imported the engine, which would register the config too."""
    code = (
        "import sys; from transformers import AutoConfig; from flash.chat.model_source import ModelSource; "
        "print(ModelSource(sys.argv[1]).load(AutoConfig).total_ut_steps)"
    )
    command = [sys.executable, "-c", code, write_family(tmp_path, "ouro")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "3\n"


def test_images_in_rows_and_replies_are_quoted_with_none_of_the_models_files(flash, tmp_path):
    def quote(code):
        (tmp_path / "environment.py").write_text(code)
        spec = write_spec(tmp_path, "Qwen/Qwen3.5-4B", "grpo", {"id": "environment.py"}, max_completion_tokens=16)
        result = CliRunner(env=flash.variables).invoke(
            app, ["train", str(spec), "--cost", "--set=gpu.type=H100", "--json"]
        )
        return json.loads(result.stdout)

    large = PEEKING.replace("(16, 16)", "(640, 480)")
    rows_only = quote(large.replace("image_observations = True", ""))
    both = quote(large)
    assert re.match(r"12 prompts of 3[0-2]\d tokens", rows_only["assumptions"][0])
    assert any("an image of 300 tokens before each later turn" in line for line in both["assumptions"])
    assert both["parts"]["training"]["usd"] > 1.2 * rows_only["parts"]["training"]["usd"]
