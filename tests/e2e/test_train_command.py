"""`flash train` through the real server, worker and trainer."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from tests.support.harness.command import EXAMPLES, SMOL, Flash, write_rows, write_spec
from tests.support.models.tiny import write_model

ROWS = [{"input": f"item {number}", "output": "ok"} for number in range(60)]
LETTERS = """
class Letters:
    dataset = [f"item {number}" for number in range(40)]
    def score_response(self, example, text):
        return sum(letter in "abcdefghijklmnopqrstuvwxyz" for letter in text) / 4
def load_environment():
    return Letters()
"""


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Wide enough to become sure of an answer."""
    return write_model(tmp_path_factory.mktemp("model"), hidden_size=96, initializer_range=0.1)


@pytest.fixture(scope="module")
def sft(flash, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    write_rows(folder / "rows.jsonl", ROWS)
    settings = {"epochs": 5, "batch_size": 8, "learning_rate": 1e-3, "eval_examples": 20, "save_every": 10}
    return flash.train(
        write_spec(folder, tiny_model, environment={"dataset": "rows.jsonl", "reward": "exact"}, **settings)
    )


def test_sft_learns_and_reports(flash, sft):
    assert (sft["state"], sft["reason"], sft["step"], sft["cost_usd"]) == ("done", "completed", 25, 0)
    assert [sft["verdict"][key] for key in ("metric", "before", "after", "cases")] == ["exact", 0, 1, 20]
    steps = flash.json("runs", "metrics", sft["id"])
    assert [step["step"] for step in steps] == list(range(1, 26))
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert all(step["grad_norm"] > 0 and step["tokens_per_second"] > 0 for step in steps)
    assert [one["step"] for one in flash.json("runs", "checkpoint", sft["id"])] == [10, 20, 25]
    assert sft["id"] in flash("runs", "list").stdout
    assert flash("runs", "status", sft["id"]).stdout.endswith(": better.\n")
    assert "tokens/s" in flash("runs", "metrics", sft["id"]).stdout
    log = flash("runs", "log", sft["id"], "-f").stdout
    assert all(part in log for part in ("Device: CPU", "sequence packing", "Sampler: transformers", "step 25/25"))
    assert "init_from_adapter" in flash("runs", "resume", sft["id"], code=1).stderr


def test_the_export_gives_the_same_answers_in_plain_peft(flash, sft, tiny_model, tmp_path):
    model = AutoPeftModelForCausalLM.from_pretrained(flash.export(sft["id"], tmp_path), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    for case in flash.cases(sft):
        chat = [{"role": "user", "content": case["input"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        answer = model.generate(input_ids=prompt, max_new_tokens=7, do_sample=False)[0, prompt.shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True) == case["after"]["answer"]


def test_an_export_never_replaces_another_adapter_unasked(flash, sft, tmp_path):
    weights = flash.export(f"{sft['id']}/step-10", tmp_path) / "adapter_model.safetensors"
    earlier = weights.read_bytes()
    assert "holds another adapter" in flash("models", "export", sft["id"], "--to", tmp_path, code=1).stderr
    assert (
        "it saved steps 10, 20, 25" in flash("models", "export", f"{sft['id']}/step-3", "--to", tmp_path, code=1).stderr
    )
    assert weights.read_bytes() == earlier
    flash("models", "export", f"{sft['id']}/final", "--to", tmp_path, "--force", "--no-check")
    assert weights.read_bytes() != earlier


def test_a_run_from_an_adapter_starts_there_and_holds_out_only_what_is_new_to_both(flash, sft, tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    run = flash.train(write_spec(tmp_path, tiny_model, init_from_adapter=sft["id"], max_steps=1, eval_examples=30))
    assert run["verdict"]["metric"] == "loss"
    assert run["verdict"]["before"] == pytest.approx(flash.json("runs", "metrics", sft["id"])[-1]["loss"], abs=0.1)
    assert {case["input"] for case in flash.cases(run)} == {case["input"] for case in flash.cases(sft)}


def test_grpo_raises_the_reward_of_an_environment(flash, tiny_model, tmp_path):
    (tmp_path / "letters.py").write_text(LETTERS)
    settings = {"max_steps": 25, "prompts_per_step": 4, "max_completion_tokens": 4, "temperature": 0.6}
    run = flash.train(
        write_spec(tmp_path, tiny_model, "grpo", {"id": "letters.py"}, learning_rate=3e-3, eval_examples=16, **settings)
    )
    assert run["verdict"]["result"] == "better"
    for step in flash.json("runs", "metrics", run["id"]):
        assert (step["reward_failures"], step["sampler_gap"] < 1e-3) == (0, True)
    for asked, number in (([], 25), (["--step", 3], 3)):
        episodes = flash.json("runs", "samples", run["id"], *asked)
        assert [(episode["step"], len(episode["turns"])) for episode in episodes] == [(number, 1)] * 32
    assert "8 of 32 episodes" in flash("runs", "samples", run["id"]).stdout


def test_opd_moves_a_student_towards_an_earlier_run(flash, sft, tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"input": f"item {number}"} for number in range(100, 160)])
    settings = {"max_steps": 20, "group_size": 8, "max_completion_tokens": 6, "learning_rate": 3e-4, "temperature": 0.8}
    chain = {"teacher_model": sft["id"], "init_from_adapter": f"{sft['id']}/step-10"}
    run = flash.train(write_spec(tmp_path, tiny_model, "opd", eval_examples=30, **chain, **settings))
    assert (run["verdict"]["metric"], run["verdict"]["result"]) == ("kl", "better")
    assert run["verdict"]["after"] < run["verdict"]["before"]


def test_a_broken_reward_fails_the_run_once_with_its_traceback(flash, tiny_model, tmp_path):
    (tmp_path / "letters.py").write_text(LETTERS.replace("/ 4", "/ 0"))
    spec = write_spec(tmp_path, tiny_model, "grpo", {"id": "letters.py"}, max_completion_tokens=2)
    refused = flash("train", spec, code=1).stderr
    assert ('File "letters.py", line 5' in refused, "add --force" in refused) == (True, True)
    run = flash.train(spec, "--force", code=1)
    assert (run["state"], run["reason"], len(run["attempts"])) == ("failed", "scoring_failed", 1)
    assert 'File "letters.py", line 5' in run["message"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose torch has no GPU")
@pytest.mark.slow
def test_a_gpu_run_never_falls_back_to_the_cpu(tiny_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    with Flash(tmp_path / "data", FLASH_DEVICE="cuda") as flash:
        run = flash.train(write_spec(tmp_path, tiny_model), code=1)
    assert (run["state"], run["step"]) == ("failed", 0)
    assert "placed on a GPU, but torch" in run["message"]


def test_a_dry_run_shows_rows_as_text_and_starts_nothing(tiny_model, tmp_path):
    rows = [{"input": "[red]hi\x1b[2J", "output": "[/b]"}, {"input": "x" * 200, "output": "y"}, *ROWS[:4]]
    write_rows(tmp_path / "rows.jsonl", rows)
    spec = write_spec(tmp_path, tiny_model, max_context_tokens=64, batch_size=2)
    flash = Flash(tmp_path / "data")
    report = flash.train(spec, "--dry-run")
    assert (report["rows"], report["dropped"], report["steps"]) == (5, {"too long": 1}, 6)
    assert (report["trained_tokens"], len(report["samples"])) == (5 + 4 * 3, 3)
    assert report["samples"][1] == {
        "text": "<|im_start|>user\nitem 0<|im_end|>\n<|im_start|>assistant\nok<|im_end|>",
        "trained": ["ok<|im_end|>"],
    }
    shown = flash("train", spec, "--dry-run").stdout
    assert "[red]hi\\x1b[2J" in shown
    assert "⟦[/b]<|im_end|>⟧" in shown
    refused = flash("train", spec, "--set", "train.max_context_tokens=8", code=1)
    assert refused.stderr.startswith("error: no rows are left to train on")
    assert sorted(path.name for path in flash.data_dir.iterdir()) == ["profiles", "rows"]


@pytest.mark.parametrize(
    ("file", "named", "rows", "first"),
    [
        ("banking77/train.csv", {"input": "text", "output": "category", "reward": "exact"}, 10_003, "card_arrival"),
        ("gsm8k/train.jsonl", {"reward": "number"}, 7473, "Natalia sold 48/2"),
        ("glaive/glaive_toolcall_en_demo.json", {}, 300, "Of course! I can help"),
    ],
)
@pytest.mark.slow
def test_public_data_goes_through_a_dry_run_as_it_is(flash, public_data, tmp_path, file, named, rows, first):
    report = flash.train(write_spec(tmp_path, SMOL, "sft", {"dataset": str(public_data / file), **named}), "--dry-run")
    assert report["rows"] + report["set_aside"] + sum(report["dropped"].values()) == rows
    assert report["rows"] > 0.75 * rows
    assert report["samples"][0]["trained"][0].startswith(first)
    if "glaive" in file:
        assert report["samples"][0]["trained"][1].startswith('<tool_call>{"name": "search_recipes", "arguments": {')


@pytest.mark.learning
def test_the_demo_reaches_a_clear_gain(flash, tmp_path):
    run = flash.train(EXAMPLES / "sft" / "spec.toml", model=SMOL)
    assert run["verdict"]["low"] > 0.5
    config = json.loads((flash.export(run["id"], tmp_path / "out") / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (SMOL, run["spec"].get("revision"))
