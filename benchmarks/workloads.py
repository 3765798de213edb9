"""The workloads, and the data that both sides get for them."""

import random
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from benchmarks.random_model import FIRST_WORD, SHAPES
from flash.core.spec import Algorithm

LORA_RANK = 32
WARM_UP_STEPS = 1


@dataclass(frozen=True)
class Workload:
    name: str
    algorithm: Algorithm
    rows: int
    group: int = 1
    prompt: int = 0
    longest: int = 2048
    """The longest completion, or for SFT the longest row."""
    lognormal: tuple[float, float] | None = None
    """Mu and sigma of those lengths; without it they all are the longest."""
    trl_micro_batch: int = 1
    model: str = "qwen3-4b"
    teacher: str | None = None

    @property
    def shapes(self) -> list[str]:
        return [self.model, *([self.teacher] if self.teacher else [])]

    def lengths(self, step: int) -> list[int]:
        rng, count = random.Random(step), self.rows * self.group
        if self.lognormal is None:
            return [self.longest] * count
        shortest = 32 if self.algorithm == "sft" else 1
        return [min(max(round(rng.lognormvariate(*self.lognormal)), shortest), self.longest) for _ in range(count)]

    def token_rows(self, step: int) -> list[list[int]]:
        """The step's prompts, or for SFT its whole rows."""
        rng, words = random.Random(f"tokens {step}"), range(FIRST_WORD, SHAPES[self.model]["vocab_size"])
        lengths = self.lengths(step) if self.algorithm == "sft" else [self.prompt] * self.rows
        return [rng.choices(words, k=length) for length in lengths]

    def tiny(self) -> "Workload":
        """A version that a CPU gets through in seconds, to check that the benchmark itself works."""
        short = replace(self, rows=4, group=min(self.group, 2), prompt=self.prompt // 32, longest=self.longest // 32)
        return replace(short, trl_micro_batch=2, model="tiny", teacher=self.teacher and "tiny")


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("sft", "sft", rows=64, lognormal=(6.1, 0.7)),
        Workload("long", "grpo", rows=16, group=8, prompt=1536, longest=128, trl_micro_batch=4),
        Workload("reason", "grpo", rows=16, group=8, prompt=128, longest=512, trl_micro_batch=8),
        Workload("ragged", "grpo", rows=16, group=8, prompt=128, lognormal=(5.5, 0.8), trl_micro_batch=2),
        Workload("distil", "opd", 64, 1, 256, 256, trl_micro_batch=16, model="qwen3-1.7b", teacher="qwen3-4b"),
    )
}


class Step(NamedTuple):
    seconds: float
    trained_tokens: int


def speed(steps: list[Step]) -> tuple[float, float]:
    """The median seconds a step and the median trained tokens a second, after the warm-up."""
    timed = steps[WARM_UP_STEPS:]
    return median(step.seconds for step in timed), median(step.trained_tokens / step.seconds for step in timed)
