"""A workload through TRL, with the first of its settings."""

import random
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.random_model import words
from benchmarks.workloads import LORA_RANK, WORKLOADS, Step, Workload

ON_GPU = torch.cuda.is_available()
PACK_TOKENS = 8192 if ON_GPU else 64
# The same for every workload, so that vLLM compiles a model once.
CONTEXT = max(workload.prompt + workload.longest for workload in WORKLOADS.values())
PACKS_PER_STEP = 5  # A little over the 64 rows of Flash's step.


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.tokens: Any = 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.steps.append(Step(time.perf_counter() - self._started, int(self.tokens)))
        self.tokens = 0
        print(self.steps[-1])


def measure(workload: Workload, models: Path, steps: int) -> list[Step]:
    clock = Clock()
    model = str(models / workload.model)
    settings = {
        "output_dir": str(models / "trl-output"),
        "max_steps": steps,
        "learning_rate": 1e-5,
        "gradient_checkpointing": workload.trl[0].checkpointing,
        "use_liger_kernel": ON_GPU,
        "bf16": ON_GPU,
        "model_init_kwargs": {"dtype": "bfloat16" if ON_GPU else "float32"},
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    parts = {
        "model": model,
        "processing_class": AutoTokenizer.from_pretrained(model),
        "peft_config": LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"),
        "callbacks": [clock],
    }
    if workload.algorithm == "sft":
        trainer = _sft_trainer(workload, steps, settings, parts, clock)
    else:
        trainer = _rollout_trainer(workload, models, steps, settings, parts, clock)
    trainer.train()
    return clock.steps


def _sft_trainer(workload: Workload, steps: int, settings: dict[str, Any], parts: dict[str, Any], clock: Clock) -> Any:
    # With rows to spare, best-fit packing leaves next to no padding.
    rows = [row for step in range(4 * steps) for row in workload.token_rows(step)]
    settings["model_init_kwargs"]["attn_implementation"] = "flex_attention" if ON_GPU else "sdpa"
    config = trl.SFTConfig(
        packing=True,
        max_length=PACK_TOKENS,
        pad_to_multiple_of=PACK_TOKENS,  # One shape, so that flex attention is compiled once.
        per_device_train_batch_size=1,
        gradient_accumulation_steps=PACKS_PER_STEP,
        **settings,
    )
    trainer = trl.SFTTrainer(args=config, train_dataset=Dataset.from_dict({"input_ids": rows}), **parts)
    training_step = trainer.training_step

    def counting_step(model: Any, inputs: dict[str, Any], *rest: Any) -> Any:
        clock.tokens += (inputs["labels"] != -100).sum()
        return training_step(model, inputs, *rest)

    trainer.training_step = counting_step
    return trainer


def _rollout_trainer(
    workload: Workload, models: Path, steps: int, settings: dict[str, Any], parts: dict[str, Any], clock: Clock
) -> Any:
    prompts = [[{"role": "user", "content": words(row)}] for step in range(steps) for row in workload.token_rows(step)]
    parts["train_dataset"] = Dataset.from_dict({"prompt": prompts})
    settings |= {
        "per_device_train_batch_size": workload.trl[0].micro_batch,
        "gradient_accumulation_steps": workload.rows * workload.group // workload.trl[0].micro_batch,
        "max_completion_length": workload.longest,
        "use_vllm": ON_GPU,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": workload.trl[0].sampler_share,
        "vllm_max_model_length": CONTEXT,
    }
    if workload.teacher:
        config = trl.DistillationConfig(teacher_model_init_kwargs=dict(settings["model_init_kwargs"]), **settings)
        trainer = trl.DistillationTrainer(teacher_model=str(models / workload.teacher), args=config, **parts)
    else:
        config = trl.GRPOConfig(num_generations=workload.group, vllm_importance_sampling_correction=False, **settings)
        trainer = trl.GRPOTrainer(reward_funcs=_random_reward, args=config, **parts)
    if ON_GPU:
        _set_lengths(trainer.vllm_generation.llm, workload, clock)
    return trainer


def _random_reward(completions: list[Any], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def _set_lengths(llm: Any, workload: Workload, clock: Clock) -> None:
    """Give each completion the length that it has on Flash's side."""
    generate = llm.generate

    def sized_generate(prompts: list[Any], sampling_params: Any, **options: Any) -> list[Any]:
        each = [sampling_params.clone() for _ in prompts]
        for params, length in zip(each, workload.lengths(len(clock.steps)), strict=True):
            params.max_tokens = length
        results = generate(prompts, sampling_params=each, **options)
        clock.tokens += sum(len(result.outputs[0].token_ids) for result in results)
        return results

    llm.generate = sized_generate
