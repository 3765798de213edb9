"""A workload through TRL. Unsloth's side uses the same trainers, which it has patched."""

import random
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.common.peers import add_vllm_options
from benchmarks.common.random_model import SHAPES, words
from benchmarks.speed.case import Case
from benchmarks.speed.clock import Clock
from benchmarks.speed.workloads import ATTENTION, COMPARED, LORA_RANK, Tuning, Workload
from flash.plan.model_shapes import shape_of

ON_GPU = torch.cuda.is_available()
# The same for every workload, so that vLLM compiles a model once.
CONTEXT = max(workload.prompt + workload.longest for workload in COMPARED.values())
_FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")
_DELTANET = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
_EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")


class _Ticks(TrainerCallback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.tokens: Any = 0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        tokens, self.tokens = int(self.tokens), 0
        self.clock.tick(tokens)


def train(case: Case, folder: Path, clock: Clock, result: dict[str, Any]) -> None:
    """Until the clock ends it."""
    workload = case.workload
    shape = shape_of(SHAPES[workload.model])
    if ON_GPU and shape.state_width:
        _allow_deltanet_kernels()
    loading = {"dtype": "bfloat16" if ON_GPU else "float32"}
    settings = {"use_liger_kernel": ON_GPU, "model_init_kwargs": loading}
    if workload.teacher:
        settings["teacher_model_init_kwargs"] = dict(loading)
    if shape.experts:  # Grouped by torch. Liger's own experts would leave their adapters without a gradient.
        loading["experts_implementation"] = "grouped_mm"
        settings["liger_kernel_config"] = {"swiglu": workload.attention_only}
    if workload.algorithm == "sft" and case.tuning:
        loading["attn_implementation"] = "flex_attention" if ON_GPU and not shape.state_width else "sdpa"
        settings["pad_to_multiple_of"] = case.tuning.pack_tokens  # One shape, so that flex attention is compiled once.
    fit_vllm_to(workload)
    parts = {"model": str(case.models / workload.model), "peft_config": LoraConfig(**adapter_of(workload))}
    run_trainer(case, folder, clock, result, settings, parts)


def _allow_deltanet_kernels() -> None:
    """Fails without flash-linear-attention, since transformers would silently run its slow stand-in.

    That library refuses one backward kernel on Hopper before Triton 3.7.1, which miscompiles it for heads of 33 to 64.
    These heads have 128, and only the time is used.
    """
    import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True  # type: ignore[attr-defined]


def adapter_of(workload: Workload) -> dict[str, Any]:
    """PEFT's settings for the parameters that Flash trains."""
    config = SHAPES[workload.model]
    adapter: dict[str, Any] = {"r": LORA_RANK, "lora_alpha": 2 * LORA_RANK, "target_modules": list(ATTENTION)}
    if workload.attention_only:
        return adapter
    if "linear_num_value_heads" in config:
        adapter["target_modules"] += _DELTANET
    if "num_experts" not in config:
        adapter["target_modules"] += _FEED_FORWARD
        return adapter
    rank = LORA_RANK // config["num_experts_per_tok"]
    patterns = {"rank_pattern": dict.fromkeys(_EXPERTS, rank), "alpha_pattern": dict.fromkeys(_EXPERTS, 2 * rank)}
    return adapter | patterns | {"target_parameters": list(_EXPERTS)}


def fit_vllm_to(workload: Workload) -> None:
    """The options that Flash's vLLM has for Qwen3.5: no vision tower, and no kernel that takes minutes to build."""
    if ON_GPU and workload.has_rollouts and "vision_config" in SHAPES[workload.model]:
        add_vllm_options(language_model_only=True, gdn_prefill_backend="triton")


def run_trainer(
    case: Case, folder: Path, clock: Clock, result: dict[str, Any], settings: dict[str, Any], parts: dict[str, Any]
) -> None:
    """`settings` are for the trainer's config, and `parts` for the trainer."""
    workload = case.workload
    assert case.tuning
    ticks = _Ticks(clock)
    steps = workload.warm_up + workload.steps + case.profiled
    settings |= {"output_dir": str(folder), "max_steps": steps, "learning_rate": 1e-5, "bf16": ON_GPU}
    settings |= {"optim": "adamw_torch_fused", "gradient_checkpointing": case.tuning.checkpointing}
    settings |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": steps}
    parts |= {"processing_class": AutoTokenizer.from_pretrained(case.models / workload.model), "callbacks": [ticks]}
    if workload.teacher:
        parts["teacher_model"] = str(case.models / workload.teacher)
    make = {"sft": _sft_trainer, "dpo": _dpo_trainer}.get(workload.algorithm, _rollout_trainer)
    trainer = make(workload, case.tuning, settings, parts, ticks)
    result["trained_parameters"] = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    result["precision"] = case.tuning.precision
    trainer.train()


def _sft_trainer(
    workload: Workload, tuning: Tuning, settings: dict[str, Any], parts: dict[str, Any], ticks: _Ticks
) -> Any:
    # With rows to spare, best-fit packing leaves next to no padding.
    rows = [row for step in range(3 * settings["max_steps"]) for row in workload.token_rows(step)]
    config = trl.SFTConfig(
        packing=True,
        max_length=tuning.pack_tokens,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=tuning.packs,
        **settings,
    )
    trainer = trl.SFTTrainer(args=config, train_dataset=Dataset.from_dict({"input_ids": rows}), **parts)
    if ON_GPU and not trainer.args.packing:
        raise RuntimeError("the peer has turned packing off, so it would not be timed at its best")
    return _counting(trainer, ticks, lambda inputs: inputs["labels"] != -100)


def _dpo_trainer(
    workload: Workload, tuning: Tuning, settings: dict[str, Any], parts: dict[str, Any], ticks: _Ticks
) -> Any:
    rows = [row for step in range(settings["max_steps"]) for row in workload.pairs(step)]
    config = trl.DPOConfig(
        max_length=workload.prompt + workload.longest,
        per_device_train_batch_size=tuning.micro_batch,
        gradient_accumulation_steps=workload.rows // tuning.micro_batch,
        **settings,
    )
    trainer = trl.DPOTrainer(args=config, train_dataset=Dataset.from_list(rows), **parts)
    return _counting(trainer, ticks, lambda inputs: inputs["completion_mask"])


def _counting(trainer: Any, ticks: _Ticks, is_trained: Callable[[dict[str, Any]], Any]) -> Any:
    """The trainer, which now counts the tokens that it trains."""
    training_step = trainer.training_step

    def counting_step(model: Any, inputs: dict[str, Any], *rest: Any, **options: Any) -> Any:
        ticks.tokens += is_trained(inputs).sum()
        return training_step(model, inputs, *rest, **options)

    trainer.training_step = counting_step
    return trainer


def _rollout_trainer(
    workload: Workload, tuning: Tuning, settings: dict[str, Any], parts: dict[str, Any], ticks: _Ticks
) -> Any:
    rows = [row for step in range(settings["max_steps"]) for row in workload.token_rows(step)]
    parts["train_dataset"] = Dataset.from_dict({"prompt": [[{"role": "user", "content": words(row)}] for row in rows]})
    settings |= {
        "per_device_train_batch_size": tuning.micro_batch,
        "gradient_accumulation_steps": workload.rows * workload.group // tuning.micro_batch,
        "max_completion_length": workload.longest,
        "use_vllm": ON_GPU,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": tuning.sampler_share,
        "vllm_max_model_length": CONTEXT,
    }
    if workload.teacher:
        trainer = trl.DistillationTrainer(args=trl.DistillationConfig(**settings), **parts)
    else:
        settings |= {"num_generations": workload.group, "beta": 0.0, "vllm_importance_sampling_correction": False}
        trainer = trl.GRPOTrainer(reward_funcs=_random_reward, args=trl.GRPOConfig(**settings), **parts)
    if ON_GPU:
        _set_lengths(trainer.vllm_generation.llm, workload, ticks)
    else:
        _count_generated(trainer.model, ticks)
    return trainer


def _random_reward(completions: list[Any], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def _set_lengths(llm: Any, workload: Workload, ticks: _Ticks) -> None:
    """Give each completion the length that it has on Flash's side."""
    generate = llm.generate

    def sized_generate(prompts: list[Any], sampling_params: Any, **options: Any) -> list[Any]:
        each = [sampling_params.clone() for _ in prompts]
        for params, length in zip(each, workload.lengths(len(ticks.clock.steps)), strict=True):
            params.max_tokens = length
        results = generate(prompts, sampling_params=each, **options)
        ticks.tokens += sum(len(result.outputs[0].token_ids) for result in results)
        return results

    llm.generate = sized_generate


def _count_generated(model: Any, ticks: _Ticks) -> None:
    """A CPU samples through transformers, where every completion is the longest."""
    generate = model.generate

    def counting_generate(**options: Any) -> Any:
        tokens = generate(**options)
        ticks.tokens += tokens.numel() - options["input_ids"].numel()
        return tokens

    model.generate = counting_generate
