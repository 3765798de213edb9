"""A workload through Unsloth, with the older TRL that it patches."""

# It must come before TRL, PEFT and transformers.
from unsloth import FastLanguageModel  # type: ignore[import-not-found]  # isort: skip

from pathlib import Path
from typing import Any

from benchmarks.speed.case import Case
from benchmarks.speed.clock import Clock
from benchmarks.speed.trl_side import CONTEXT, ON_GPU, adapter_of, fit_vllm_to, run_trainer
from benchmarks.speed.workloads import LORA_RANK


def train(case: Case, folder: Path, clock: Clock, result: dict[str, Any]) -> None:
    """Until the clock ends it."""
    workload = case.workload
    tuning = case.tuning
    assert tuning
    samples = workload.has_rollouts
    checkpointing = tuning.checkpointing  # Its own kind, "unsloth", also copies to the host, to save yet more memory.
    fit_vllm_to(workload)
    model, _ = FastLanguageModel.from_pretrained(
        str(case.models / workload.model),
        max_seq_length=CONTEXT if samples else tuning.pack_tokens,
        load_in_4bit=workload.in_4_bits,
        load_in_fp8=tuning.precision == "fp8",
        use_gradient_checkpointing=checkpointing,
        fast_inference=samples and ON_GPU,
        gpu_memory_utilization=tuning.sampler_share,
        max_lora_rank=LORA_RANK,
    )
    model = FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=checkpointing, **adapter_of(workload))
    run_trainer(case, folder, clock, result, {}, {"model": model})
