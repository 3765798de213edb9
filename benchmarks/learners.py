"""One recipe on Banking77's rows, through Flash and through TRL. Each saves its adapter and returns its rewards."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.data.prepare import prepare
from flash.engine.model.policy import Policy
from flash.envs.dataset_task import DatasetTask
from flash.plan.schedule import rows_of_step
from flash.spec.validation import parse_spec
from flash.train.components import assemble
from flash.train.reporter import Reporter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SYSTEM = "Name the intent."
ANSWER_TOKENS = 24
GROUP = 8
RANK = 32
ALPHA = 64
Rows = list[dict[str, str]]


class Recipe(NamedTuple):
    algorithm: str
    learning_rate: float
    steps: int
    rows: int
    """For each step."""

    @property
    def schedule(self) -> str:
        return "linear" if self.algorithm == "sft" else "constant"


def chat(row: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["text"]}]


def _flash(model: str, recipe: Recipe, rows: Rows, seed: int, start: Callable[[], Path], out: Path) -> list[Any]:
    out.mkdir(parents=True, exist_ok=True)
    file = out / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    train = {"max_steps": recipe.steps, "learning_rate": recipe.learning_rate, "lr_schedule": recipe.schedule}
    train |= {"eval_examples": 0, "lora_rank": RANK, "lora_alpha": ALPHA}
    if supervised := recipe.algorithm == "sft":
        train["batch_size"] = recipe.rows
    else:
        train |= {"prompts_per_step": recipe.rows, "group_size": GROUP, "max_completion_tokens": ANSWER_TOKENS}
    environment = {"dataset": str(file), "input": "text", "output": "category", "system": SYSTEM, "reward": "exact"}
    tables = {"model": model, "algorithm": recipe.algorithm, "seed": seed, "environment": environment, "train": train}
    spec = parse_spec(tables)
    task = DatasetTask(spec.environment, [file], [], supervised)
    renderer = Renderer.load(ModelSource.of(spec))
    data = prepare(spec, task, renderer, set())
    policy = Policy.load(ModelSource.of(spec), DEVICE)
    if supervised:
        policy.add_adapter(spec.train, seed)
    else:
        policy.load_adapter(start(), trainable=True)
    trainer = assemble(spec, data, task, renderer, policy, None, Reporter(lambda _: None)).trainer
    steps = [
        trainer.step(step, [data.rows[index] for index in rows_of_step(spec, len(data.rows), step)]).metrics
        for step in range(1, recipe.steps + 1)
    ]
    policy.save_adapter(out)
    return [step["reward"] for step in steps if "reward" in step]


def _trl(model: str, recipe: Recipe, rows: Rows, seed: int, start: Callable[[], Path], out: Path) -> list[Any]:
    """With its defaults. It samples from the unmerged adapter, so none of its updates is rounded away."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig, PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    settings = {"max_steps": recipe.steps, "learning_rate": recipe.learning_rate, "lr_scheduler_type": recipe.schedule}
    settings |= {"output_dir": str(out), "seed": seed, "bf16": DEVICE == "cuda", "gradient_checkpointing": False}
    settings |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    records = [
        {
            "prompt": chat(row),
            "completion": [{"role": "assistant", "content": row["category"]}],
            "category": row["category"],
        }
        for row in rows
    ]
    parts = {"processing_class": AutoTokenizer.from_pretrained(model), "train_dataset": Dataset.from_list(records)}
    rewards = []

    def exact(completions: list[Any], category: list[str], **_: Any) -> list[float]:
        pairs = zip(completions, category, strict=True)
        scores = [float(said[0]["content"].strip() == wanted) for said, wanted in pairs]
        rewards.append(sum(scores) / len(scores))
        return scores

    if recipe.algorithm == "sft":
        lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
        config = trl.SFTConfig(per_device_train_batch_size=recipe.rows, **settings)
        trainer = trl.SFTTrainer(base, args=config, peft_config=lora, **parts)
    else:
        settings |= {"per_device_train_batch_size": recipe.rows * GROUP // 4, "gradient_accumulation_steps": 4}
        config = trl.GRPOConfig(num_generations=GROUP, max_completion_length=ANSWER_TOKENS, **settings)
        trainer = trl.GRPOTrainer(PeftModel.from_pretrained(base, start(), is_trainable=True), exact, config, **parts)
    trainer.train()
    trainer.model.save_pretrained(out)
    return rewards


LEARNERS = {"flash": _flash, "trl": _trl}
