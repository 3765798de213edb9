"""Finds out whether an architecture that is not listed computes the same in a tree pack as one sequence at a time."""

import random
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from flash.core.errors import first_line
from flash.core.sample import Sample
from flash.engine.forward.base import Forward
from flash.engine.forward.packed import PackedForward
from flash.engine.forward.unpacked import UnpackedForward
from flash.engine.model.policy import Policy
from flash.plan.work import Plan

# Of the logits' own spread. In bf16, rounding alone moves a deep model's by one or two hundredths.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}
_PLAN = Plan(pack_tokens=256, chunk_tokens=256, recompute=False, compile=False, cache_tokens=0)


def check_packing(policy: Policy) -> str | None:
    """What stands against tree packs, if anything does. The model is then left with the attention that it had."""
    model = policy.model
    config = policy.model.config.get_text_config()
    if _acts_only_when_long(config):
        return "has windows or positions that act only on long sequences, which the packing check cannot test"
    if not any(isinstance(layer, GradientCheckpointingLayer) for layer in model.get_decoder().modules()):
        return "has layers that Flash cannot find"
    samples = _forest(config.vocab_size)
    implementation = config._attn_implementation
    expected = _logits(UnpackedForward(policy, _PLAN), samples)
    try:
        errors = (_logits(PackedForward(policy, _PLAN), samples) - expected).norm(dim=1)
        error = (errors / (expected - expected.mean(1, keepdim=True)).norm(dim=1)).max().item()
        obstacle = None if error < TOLERANCE[model.dtype] else f"gives other logits in a tree pack, by {error:.1%}"
    except Exception as error:  # It is anyone's code, given arguments that it may not expect.
        obstacle = f"fails in a tree pack ({type(error).__name__}: {first_line(error)})"
    if obstacle:
        config._attn_implementation = implementation
    return obstacle


def _acts_only_when_long(config: Any) -> bool:
    settings = config.to_dict()
    limits = ("attention_chunk_size", "index_topk")
    windows = [key for key, value in settings.items() if value and ("window" in key or key in limits)]
    rope = str(settings.get("rope_parameters"))
    return bool(set(windows) - {"max_window_layers"}) or "dynamic" in rope or "longrope" in rope


def _forest(vocabulary: int) -> list[Sample]:
    """Short trees with long neighbours, so that whatever leaks from a neighbour is most of what a token sees."""
    rng = random.Random(0)
    sequences = []
    for root in (1, 4, 2):
        stem = rng.choices(range(vocabulary), k=root)
        sequences += [stem + rng.choices(range(vocabulary), k=length) for length in (12, 3, 7)]
    return [Sample(tokens, list(range(1, len(tokens))), []) for tokens in sequences]


@torch.no_grad()
def _logits(forward: Forward, samples: list[Sample]) -> torch.Tensor:
    found: dict[int, torch.Tensor] = {}
    for members, states in forward.passes(samples):
        sizes = [len(samples[index].trained) for index in members]
        found.update(zip(members, forward.logits(states).float().split(sizes), strict=True))
    return torch.cat([found[index] for index in range(len(samples))])
