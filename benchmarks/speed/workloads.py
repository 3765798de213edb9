"""The workloads, and the data that all sides get for them."""

import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.common.random_model import SHAPES, word_ids, words
from flash.plan.memory import kv_cache_bytes_per_token
from flash.plan.model_shapes import shape_of
from flash.spec.algorithms import ALGORITHMS

LORA_RANK = 32
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
# How far the tokens that the timed steps sample may be from those that they train.
UNBALANCED = 0.03
# A second, as measured on an H100.
PEAK_FLOPS = 798e12
PEAK_BYTES = 3.0e12


class Tuning(NamedTuple):
    """A peer's settings."""

    side: str
    micro_batch: int = 1
    sampler_share: float = 0.3
    checkpointing: bool = False
    pack_tokens: int = 8192
    packs: int = 5
    """For an SFT step: a little over the rows of Flash's."""
    precision: str = "bf16"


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
    peers: tuple[Tuning, ...] = ()
    """Each is tried, and a side's fastest counts."""
    model: str = "qwen3-4b"
    teacher: str | None = None
    attention_only: bool = False
    """Whether the adapter leaves the other layers out."""
    image_side: int = 0
    """In pixels, of the one image that each row then has."""
    turns: int = 1
    """Between them, a tool answers."""
    in_4_bits: bool = False
    gpu_gib: float | None = None
    """The rest of the GPU is taken away, so that a plan beyond this really runs out of memory."""
    cases: int = 0
    """Held-out cases, which an SFT run answers for a reward before its first step."""
    warm_up: int = 1
    steps: int = 3
    """Those that are timed."""
    uneven_steps: int = 6
    """In their place, where episodes go on from one step into the next."""

    @property
    def shapes(self) -> list[str]:
        return [self.model, *([self.teacher] if self.teacher else [])]

    @property
    def has_rollouts(self) -> bool:
        return ALGORITHMS[self.algorithm].has_rollouts

    def lengths(self, step: int) -> list[int]:
        rng = random.Random(step)
        count = self.rows * self.group
        if self.lognormal is None:
            return [self.longest] * count
        shortest = min(32, self.longest) if self.algorithm == "sft" else 1
        return [min(max(round(rng.lognormvariate(*self.lognormal)), shortest), self.longest) for _ in range(count)]

    def token_rows(self, step: int) -> list[list[int]]:
        """The step's prompts, or for SFT its whole rows."""
        rng = random.Random(f"tokens {step}")
        lengths = self.lengths(step) if self.algorithm == "sft" else [self.prompt] * self.rows
        return [rng.choices(word_ids(self.model), k=length) for length in lengths]

    def pairs(self, step: int) -> list[dict[str, str]]:
        """The step's rows for DPO. The template's end token completes each answer."""
        rng = random.Random(f"answers {step}")

        def answer() -> str:
            return words(rng.choices(word_ids(self.model), k=self.longest - 1))

        return [{"prompt": words(row), "chosen": answer(), "rejected": answer()} for row in self.token_rows(step)]

    def floor(self, step: int) -> float:
        """The seconds that no trainer beats on an H100: its products at the GPU's peak, and decoding's reads."""
        model = shape_of(SHAPES[self.model])
        lengths = self.lengths(step)
        prompts = self.rows * self.prompt
        weights = model.active_parameters + model.hidden * model.vocabulary
        flops = 4 * weights * (prompts + sum(lengths))
        if self.algorithm == "sft":
            return flops / PEAK_FLOPS
        if self.algorithm == "dpo":  # The reference reads it all too.
            return 1.5 * flops / PEAK_FLOPS
        flops += 2 * weights * prompts
        if self.teacher:
            flops += 2 * shape_of(SHAPES[self.teacher]).parameters * (prompts + sum(lengths))
        groups = [lengths[start : start + self.group] for start in range(0, len(lengths), self.group)]
        cached = sum(self.prompt * max(group) + sum(x * x / 2 for x in group) for group in groups)
        return flops / PEAK_FLOPS + (2 * weights * max(lengths) + cached * kv_cache_bytes_per_token(model)) / PEAK_BYTES

    def tiny(self) -> "Workload":
        """A version that a CPU gets through in seconds, to check that the benchmark itself works."""
        return replace(
            self,
            rows=4,
            group=min(self.group, 2),
            prompt=self.prompt // 32,
            longest=max(4, self.longest // 32),
            lognormal=self.lognormal and (self.lognormal[0] - 3, self.lognormal[1]),
            peers=tuple({one.side: Tuning(one.side, 2, pack_tokens=64, packs=2) for one in self.peers}.values()),
            model=f"tiny-{self.model}",
            teacher=self.teacher and f"tiny-{self.teacher}",
            image_side=self.image_side // 8,
            gpu_gib=None,
            cases=min(self.cases, 2),
            warm_up=1,
            steps=2,
            uneven_steps=4,
        )


def _both(**settings: Any) -> tuple[Tuning, ...]:
    return Tuning("trl", **settings), Tuning("unsloth", **settings)


def by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


_SFT = Workload("sft", "sft", rows=64, lognormal=(6.1, 0.7), peers=_both(), warm_up=2, steps=5)
_REASON = Workload("reason", "grpo", rows=16, group=8, prompt=128, longest=512, peers=_both(micro_batch=8))
_RAGGED = replace(_REASON, name="ragged", longest=2048, lognormal=(5.5, 0.8))
# Checkpointed, as on a GPU of 24 GiB.
_QLORA = Tuning("unsloth", checkpointing=True, packs=1)
_EXPERTS = replace(_SFT, model="moe-12-layers")

COMPARED = by_name(
    replace(_SFT, peers=(*_both(), Tuning("unsloth", precision="fp8"))),
    # transformers has no flex attention for this family, and a mask's cost grows with the square of the pack.
    replace(
        _SFT, name="sft-3.5", model="qwen3.5-4b", peers=(Tuning("trl", pack_tokens=4096, packs=10), Tuning("unsloth"))
    ),
    replace(_EXPERTS, name="sft-experts", attention_only=True),
    replace(_EXPERTS, name="sft-experts-all"),
    Workload(
        "sft-small",
        "sft",
        rows=16,
        lognormal=(4.0, 0.4),
        peers=_both(pack_tokens=1024, packs=1),
        model="qwen3-0.6b",
        warm_up=20,
        steps=40,
    ),
    Workload("long", "grpo", rows=16, group=8, prompt=1536, longest=128, peers=_both(micro_batch=4)),
    _REASON,
    replace(_REASON, name="reason-3.5", model="qwen3.5-4b"),
    replace(_RAGGED, peers=(Tuning("trl", 4, 0.2), Tuning("trl", 16, 0.2, True), Tuning("unsloth", 4))),
    replace(
        _RAGGED,
        name="ragged-wide",
        rows=64,
        peers=_both(micro_batch=16, sampler_share=0.5, checkpointing=True),
        steps=2,
        uneven_steps=4,
    ),
    Workload(
        "distil",
        "opd",
        rows=64,
        prompt=256,
        longest=256,
        peers=(Tuning("trl", 16), Tuning("trl", 32, 0.14)),
        model="qwen3-1.7b",
        teacher="qwen3-4b",
    ),
    Workload("dpo", "dpo", rows=16, group=2, prompt=1024, longest=256, peers=_both(micro_batch=4), warm_up=2),
    replace(_SFT, name="sft-4bit", model="qwen3-14b", rows=16, in_4_bits=True, gpu_gib=24, peers=(_QLORA,)),
)
UNTUNED = by_name(
    replace(_SFT, name="gemma-3", model="gemma-3-4b", steps=3),
    Workload(
        "llama-4096", "sft", rows=8, longest=4096, peers=_both(pack_tokens=4096, packs=8), model="llama-3.1-8b-instruct"
    ),
    Workload("images", "sft", rows=32, lognormal=(4.6, 0.5), model="qwen3.5-4b", image_side=512, warm_up=2),
    Workload("tools", "grpo", rows=16, group=8, prompt=512, longest=64, turns=4),
)
WORKLOADS = COMPARED | UNTUNED
