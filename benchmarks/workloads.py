"""The workloads, and the data that both sides get for them."""

import random
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from benchmarks.random_model import FIRST_WORD, SHAPES
from flash.plan.memory import kv_cache_bytes_per_token
from flash.plan.model_shapes import shape_of

LORA_RANK = 32
WARM_UP_STEPS = 1
# A second, as measured on an H100.
PEAK_FLOPS = 798e12
PEAK_BYTES = 3.0e12


class TrlSettings(NamedTuple):
    micro_batch: int = 1
    sampler_share: float = 0.3
    checkpointing: bool = False


@dataclass(frozen=True)
class Workload:
    name: str
    algorithm: str
    rows: int
    group: int = 1
    prompt: int = 0
    longest: int = 2048
    """The longest completion, or for SFT the longest row."""
    lognormal: tuple[float, float] | None = None
    """Mu and sigma of those lengths; without it they all are the longest."""
    trl: tuple[TrlSettings, ...] = (TrlSettings(),)
    """Each is tried, and the fastest counts."""
    model: str = "qwen3-4b"
    teacher: str | None = None

    @property
    def shapes(self) -> list[str]:
        return [self.model, *([self.teacher] if self.teacher else [])]

    def lengths(self, step: int) -> list[int]:
        rng = random.Random(step)
        count = self.rows * self.group
        if self.lognormal is None:
            return [self.longest] * count
        shortest = 32 if self.algorithm == "sft" else 1
        return [min(max(round(rng.lognormvariate(*self.lognormal)), shortest), self.longest) for _ in range(count)]

    def token_rows(self, step: int) -> list[list[int]]:
        """The step's prompts, or for SFT its whole rows."""
        rng = random.Random(f"tokens {step}")
        words = range(FIRST_WORD, SHAPES[self.model]["vocab_size"])
        lengths = self.lengths(step) if self.algorithm == "sft" else [self.prompt] * self.rows
        return [rng.choices(words, k=length) for length in lengths]

    def floor(self, step: int) -> float:
        """The seconds that no trainer beats on an H100: its products at the GPU's peak, and decoding's reads."""
        model = shape_of(SHAPES[self.model])
        lengths = self.lengths(step)
        prompts = self.rows * self.prompt
        weights = model.active_parameters + model.hidden * model.vocabulary
        flops = 4 * weights * (prompts + sum(lengths))
        if self.algorithm == "sft":
            return flops / PEAK_FLOPS
        flops += 2 * weights * prompts
        if self.teacher:
            flops += 2 * shape_of(SHAPES[self.teacher]).parameters * (prompts + sum(lengths))
        groups = [lengths[start : start + self.group] for start in range(0, len(lengths), self.group)]
        cached = sum(self.prompt * max(group) + sum(x * x / 2 for x in group) for group in groups)
        return flops / PEAK_FLOPS + (2 * weights * max(lengths) + cached * kv_cache_bytes_per_token(model)) / PEAK_BYTES

    def tiny(self) -> "Workload":
        """A version that a CPU gets through in seconds, to check that the benchmark itself works."""
        short = replace(self, rows=4, group=min(self.group, 2), prompt=self.prompt // 32, longest=self.longest // 32)
        return replace(short, trl=(TrlSettings(2),), model="tiny", teacher=self.teacher and "tiny")


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("sft", "sft", rows=64, lognormal=(6.1, 0.7)),
        Workload("long", "grpo", rows=16, group=8, prompt=1536, longest=128, trl=(TrlSettings(4),)),
        Workload("reason", "grpo", rows=16, group=8, prompt=128, longest=512, trl=(TrlSettings(8),)),
        Workload(
            "ragged",
            "grpo",
            rows=16,
            group=8,
            prompt=128,
            lognormal=(5.5, 0.8),
            trl=(TrlSettings(4, 0.2), TrlSettings(16, 0.2, True)),
        ),
        Workload(
            "distil",
            "opd",
            rows=64,
            prompt=256,
            longest=256,
            trl=(TrlSettings(16), TrlSettings(32, 0.14)),
            model="qwen3-1.7b",
            teacher="qwen3-4b",
        ),
    )
}


class Step(NamedTuple):
    seconds: float
    trained_tokens: int


def speed(steps: list[Step]) -> tuple[float, float]:
    """The median seconds a step and the median trained tokens a second, after the warm-up."""
    timed = steps[WARM_UP_STEPS:]
    return median(step.seconds for step in timed), median(step.trained_tokens / step.seconds for step in timed)
