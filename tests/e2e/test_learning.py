"""A real model learns, through `flash train`. These take long: `make learn`. They use the GPU where there is one."""

import time

import anthropic
import openai
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from tests.support.harness.command import EXAMPLES, SMOL, Flash

pytestmark = [pytest.mark.learning, pytest.mark.timeout(3600)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    with Flash(tmp_path_factory.mktemp("data"), FLASH_DEVICE=DEVICE) as command:
        yield command
        # GPT-2 has no template, so it does not teach a turn's end.
        runs = [run for run in command.json("runs", "list") if "gpt2" not in str(run["spec"]["train"])]
    assert not [(run["spec"], run["warnings"]) for run in runs if run["warnings"]], "no example deserves a warning"


@pytest.fixture(scope="module")
def banking(public_data):
    files = {"environment__dataset": "train.csv", "environment__eval_dataset": "test.csv"}
    return {"model": SMOL} | {key: public_data / "banking77" / name for key, name in files.items()}


@pytest.fixture(scope="module")
def banking_sft(flash, banking):
    return flash.train(EXAMPLES / "banking77-sft.toml", **banking)


@pytest.fixture(scope="module")
def short_sft(flash, banking):
    return flash.train(EXAMPLES / "banking77-sft.toml", **banking, train__max_examples=300, train__eval_examples=0)


def assert_better(flash, run):
    verdict = run["verdict"]
    steps = flash.json("runs", "metrics", run["id"])
    print(f"\n{run['algorithm']}:", {name: value for name, value in verdict.items() if name != "examples"})
    print(f"from {run['created_at']} to {run['ended_at']}")
    print("warnings:", run["warnings"])
    for name in ("reward", "entropy", "cut_off", "groups_without_signal"):
        if name in steps[0]:
            print(name, *(f"{step[name] or 0:.2g}" for step in steps[:: 1 + len(steps) // 60]))
    assert verdict["low"] > 0
    if run["algorithm"] != "sft":
        gaps = [step["sampler_gap"] for step in steps]
        print(f"sampler gap from {min(gaps):.2g} to {max(gaps):.2g}")
        assert max(gaps) < (0.1 if DEVICE == "cuda" else 1e-3)
        assert f"Sampler: {'vLLM' if DEVICE == 'cuda' else 'transformers'}" in flash("runs", "log", run["id"]).stdout


def peft_answers(folder, questions, system):
    """Greedy answers from nothing but PEFT and transformers."""
    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    answers = []
    for start in range(0, len(questions), 128):
        chats = [
            [{"role": "system", "content": system}, {"role": "user", "content": question}]
            for question in questions[start : start + 128]
        ]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**batch.to(DEVICE), max_new_tokens=24, do_sample=False)
        answers += tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


def test_sft_on_banking77(flash, banking_sft, tmp_path):
    assert_better(flash, banking_sft)
    assert banking_sft["verdict"]["after"] >= 0.75
    cases = sorted(flash.cases(banking_sft), key=lambda case: len(case["input"]))
    answers = peft_answers(flash.export(banking_sft["id"], tmp_path), [c["input"] for c in cases], "Name the intent.")
    same = sum(answer == case["after"]["answer"] for answer, case in zip(answers, cases, strict=True))
    right = sum(answer.strip() == case["expected"] for answer, case in zip(answers, cases, strict=True))
    print(f"plain PEFT: the same answer in {same} of {len(cases)} cases, exact match {right / len(cases):.4f}")
    # On a GPU the verdict's answers come from bf16 weights, so near ties can fall the other way.
    assert same / len(cases) >= (0.97 if DEVICE == "cuda" else 0.999)
    assert right / len(cases) >= 0.75


def test_banking77_through_its_deployment_scores_as_its_verdict(flash, banking_sft):
    print(f"\ntrained from {banking_sft['created_at']} to {banking_sft['ended_at']}", flush=True)
    began = time.monotonic()
    deployed = flash.json("models", "deploy", banking_sft["id"], "--name=intents", code=None)
    log = flash("runs", "log", deployed["host"]).stdout
    print(f"{deployed['state']} after {time.monotonic() - began:.0f} s: {deployed['message']}", flush=True)
    assert deployed["state"] == "ready", log
    assert f"Inference engine: {'vLLM' if DEVICE == 'cuda' else 'transformers'}" in log, log
    (result,) = flash.json("env", "eval", "intents", "--concurrency=64", "--max-tokens=32")["suites"]
    verdict = banking_sft["verdict"]
    print(f"{result['score']:.4f} in {result['cases']} cases; the verdict has {verdict['after']:.4f}", flush=True)
    assert result["cases"] == verdict["cases"] and abs(result["score"] - verdict["after"]) <= 0.01

    reach = {"base_url": deployed["url"], "api_key": flash.json("server", "status")["api_key"]}
    asked = [{"role": "user", "content": "I am still waiting for my card to arrive."}]
    system = "Name the intent."
    chat = openai.OpenAI(**reach).chat.completions.create(
        model="intents", messages=[{"role": "system", "content": system}, *asked], temperature=0
    )
    message = anthropic.Anthropic(**reach).messages.create(
        model="intents", system=system, messages=asked, max_tokens=32, extra_body={"temperature": 0}
    )
    assert chat.choices[0].message.content == message.content[0].text == "card_arrival"
    flash("models", "undeploy", "intents")


def test_grpo_example(flash):
    assert_better(flash, flash.train(EXAMPLES / "grpo" / "spec.toml", model=SMOL))


def test_code_example(flash):
    assert_better(flash, flash.train(EXAMPLES / "code" / "spec.toml", model=SMOL))


def test_opd_example(flash):
    run = flash.train(EXAMPLES / "opd" / "spec.toml", model=SMOL)
    assert run["verdict"]["metric"] == "kl"
    assert_better(flash, run)


def test_a_teacher_with_another_tokenizer_lowers_the_aligned_kl(flash):
    run = flash.train(EXAMPLES / "opd" / "spec.toml", model=SMOL, train__teacher_model="openai-community/gpt2")
    assert_better(flash, run)
    shares = [step["aligned"] for step in flash.json("runs", "metrics", run["id"])]
    print(f"from {min(shares):.3f} to {max(shares):.3f} of the tokens were aligned")
    assert min(shares) > 0.8  # The end of a turn is not, since GPT-2 has no template.


def test_tools_example_learns_under_grpo_and_is_then_distilled(flash):
    grpo = flash.train(EXAMPLES / "tools" / "spec.toml", model=SMOL)
    assert_better(flash, grpo)
    opd = flash.train(EXAMPLES / "tools" / "opd.toml", model=SMOL, train__teacher_model=grpo["id"])
    assert_better(flash, opd)
    for run in (grpo, opd):
        first, *_, last = steps = flash.json("runs", "metrics", run["id"])
        print(*(f"{name} {first[name]:.3g} to {last[name]:.3g}" for name in ("reward", "turns", "seconds")), sep=", ")
        assert last["turns"] > first["turns"]
        assert not any(step["reward_failures"] for step in steps)


@pytest.mark.parametrize("kind", ["single-turn", "multi-turn", "tools"])
def test_a_scaffold_learns_as_it_is(flash, tmp_path, kind):
    flash("env", "setup", tmp_path, f"--{kind}")
    sft = flash.train(tmp_path / "spec.toml", model=SMOL)
    assert_better(flash, sft)
    grpo = flash.train(tmp_path / "grpo.toml", model=SMOL, train__init_from_adapter=sft["id"])
    print(f"then grpo: {grpo['verdict']['before']:.3g} to {grpo['verdict']['after']:.3g}")
    assert grpo["verdict"]["result"] != "worse"


@needs_gpu
def test_the_worked_case_of_sft_then_grpo_or_opd(flash, banking, short_sft, banking_sft):
    grpo = flash.train(EXAMPLES / "banking77-grpo.toml", **banking, train__init_from_adapter=short_sft["id"])
    assert_better(flash, grpo)
    chain = {"train__init_from_adapter": short_sft["id"], "train__teacher_model": banking_sft["id"]}
    assert_better(flash, banking_sft)
    assert_better(flash, flash.train(EXAMPLES / "banking77-opd.toml", **banking, **chain))
