"""The values that Flash chooses where a spec has none."""

import pytest

from flash.chat.renderer import Renderer
from flash.client import Client
from flash.core.errors import InputError
from flash.data.prepare import prepare
from flash.plan.catalog import MODELS
from flash.plan.defaults import default_learning_rate, default_rows_per_step
from flash.spec.loading import load_spec
from flash.spec.validation import parse_spec, stored_spec
from tests.support.harness.command import write_rows, write_spec
from tests.support.harness.tasks import load_task, make_spec
from tests.support.models.tiny import byte_tokenizer

QWEN = MODELS["Qwen/Qwen3-8B"]
SMOL = QWEN.model_copy(update={"family": "llama", "hidden": 576})
ROWS = [{"input": f"question {number}", "output": str(number)} for number in range(40)]


def data_of(folder, rows, algorithm="sft", positions=None, **train):
    spec = make_spec(algorithm, train=train, dataset=write_rows(folder / "rows.jsonl", rows), reward="exact")
    renderer = Renderer(byte_tokenizer())
    renderer.positions = positions
    task = load_task(spec, folder)
    data = prepare(spec, task, renderer, set())
    again = prepare(parse_spec(data.spec.to_tables()), task, renderer, set())
    assert (again.spec, again.rows, again.cases) == (data.spec, data.rows, data.cases), "the trainer must agree"
    return data


@pytest.mark.parametrize(("algorithm", "low", "high"), [("sft", 1.2e-3, 2.4e-3), ("grpo", 5e-5, 2e-4)])
def test_the_rate_for_banking77_is_among_those_that_the_sweeps_found_best(algorithm, low, high):
    assert low <= default_learning_rate(algorithm, SMOL, alpha=64, steps=126, rows_per_step=32) <= high


@pytest.mark.parametrize(("family", "exponent"), [("qwen3", 0.0775), ("llama", 0.781), ("gemma3_text", 0.781)])
@pytest.mark.parametrize("hidden", [2048, 4096, 8192])
def test_large_models_get_the_published_rate(family, exponent, hidden):
    model = QWEN.model_copy(update={"family": family, "hidden": hidden})
    published = 5e-4 * (2000 / hidden) ** exponent
    rate = default_learning_rate("sft", model, alpha=32, steps=1000, rows_per_step=128)
    assert rate == pytest.approx(published, rel=0.04)


def test_the_rate_falls_with_alpha_with_the_runs_length_and_in_small_steps():
    rates = [default_learning_rate("sft", QWEN, 64, steps, 32) for steps in (5, 100, 1000, 10_000)]
    assert rates[0] == rates[1] > rates[2] > rates[3]
    assert default_learning_rate("sft", QWEN, 256, 100, 32) == pytest.approx(rates[1] / 2, rel=0.05)
    assert default_learning_rate("sft", QWEN, 64, 100, 4) == pytest.approx(rates[1] / 2, rel=0.05)


def test_small_sets_get_small_steps():
    assert [default_rows_per_step("sft", rows, 32) for rows in (20, 600, 2000, 4000, 10**6)] == [4, 4, 16, 32, 32]
    assert [default_rows_per_step("grpo", rows, 64) for rows in (300, 2000, 10_000)] == [8, 16, 64]


def test_a_given_number_of_steps_keeps_the_full_size(tmp_path):
    assert data_of(tmp_path, ROWS, max_steps=3).spec.train.batch_size == 32


def test_the_context_follows_the_rows_up_to_the_models_limit_and_counts_the_tokens_dropped(tmp_path):
    rows = [*ROWS, {"input": "long", "output": "x" * 3000}, {"input": "longer", "output": "y" * 5000}]
    whole = data_of(tmp_path, rows, eval_examples=0)
    assert not whole.dropped and 5000 < whole.spec.train.max_context_tokens < 5100
    bounded = data_of(tmp_path, rows, positions=4096, eval_examples=0)
    assert (bounded.dropped, bounded.dropped_tokens) == ({"too long": 1}, 5001)
    assert "the model's 4096 positions" in bounded.warnings[0] and "the longest has 5,0" in bounded.warnings[0]
    assert "their answers have 5,001 in all" in bounded.warnings[0]


def test_no_turn_of_glaive_is_dropped(public_data, tmp_path):
    spec = make_spec(dataset=public_data / "glaive" / "glaive_toolcall_en_demo.json")
    assert not prepare(spec, load_task(spec, tmp_path), Renderer(byte_tokenizer()), set()).dropped


def test_completions_have_room_for_the_references_within_the_users_context(tmp_path):
    rows = [{"input": f"question {number}", "output": f"{number:x<800}"} for number in range(40)]
    assert data_of(tmp_path, ROWS, "grpo").spec.train.max_completion_tokens == 320
    assert data_of(tmp_path, rows, "grpo").spec.train.max_completion_tokens == 1065
    bounded = data_of(tmp_path, rows, "grpo", max_context_tokens=600)
    assert not bounded.dropped and 500 < bounded.spec.train.max_completion_tokens < 600


def test_what_the_user_set_stays(tmp_path):
    given = {"prompts_per_step": 64, "max_completion_tokens": 9, "max_context_tokens": 99}
    train = data_of(tmp_path, ROWS, "grpo", **given).spec.train
    assert {key: getattr(train, key) for key in given} == given and not train.derived


def test_in_a_copy_of_a_runs_spec_the_values_are_the_users(tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    spec = load_spec(write_spec(tmp_path, "a/b", max_completion_tokens=16, derived=["max_completion_tokens"]))
    assert spec.user_set("max_completion_tokens")


def test_an_algorithm_may_be_written_in_capitals():
    assert make_spec("GRPO", dataset="rows.csv", reward="exact").algorithm == "grpo"


def test_a_ruinous_rate_is_an_error_but_a_stored_run_keeps_it():
    tables = {"model": "a/b", "environment": {"dataset": "rows.csv"}, "train": {"learning_rate": 50}}
    with pytest.raises(InputError, match=r"train\.learning_rate: 50 would ruin the model"):
        parse_spec(tables)
    assert stored_spec(tables).train.learning_rate == 50


@pytest.mark.slow
def test_the_dry_run_shows_the_values_that_a_run_gets_from_the_cli_or_the_client(flash, tiny_model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    spec = write_spec(tmp_path, tiny_model)
    chosen = flash.train(spec, "--dry-run")["spec"]["train"]
    assert chosen["derived"] == ["learning_rate", "batch_size", "max_context_tokens"]
    shown = f"learning_rate = {chosen['learning_rate']:g}, batch_size = 4, max_context_tokens = 1024"
    assert shown in flash("train", spec, "--dry-run").stdout

    assert flash.train(spec)["spec"]["train"] == chosen
    server = flash.json("server", "status")
    tables = {"model": str(tiny_model), "environment": {"dataset": str(rows)}}
    submitted = Client(server["url"], server["api_key"]).submit(tables, device="cpu")
    run = flash.json("runs", "status", submitted.id, "-f")
    assert run["spec"]["train"] == chosen
    assert flash.json("runs", "metrics", run["id"])[0]["learning_rate"] == chosen["learning_rate"]
    assert "FAIL" not in flash("runs", "audit", run["id"], "--model", tiny_model).stdout
