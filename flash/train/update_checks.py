"""What an audit needs to know of a step: whether there was anything to learn from, and whether the weights moved."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flash.core.events import Metrics
from flash.core.sample import Sample
from flash.spec.schema import RunSpec

# AdamW moves a weight by about the learning rate. This share of it is no more than rounding, or a gradient of nothing.
LEAST_MOVE = 1e-3
# In nats a token, beyond twice the sampler's gap: a teacher that is the student leads it by that gap alone.
LEAST_LEAD = 1e-4


def has_signal(spec: RunSpec, samples: Sequence[Sample], groups: int, metrics: Metrics) -> bool:
    if spec.algorithm == "grpo":
        return (metrics.get("groups_without_signal") or 0) < groups
    if spec.algorithm == "opd":
        noise = spec.train.kl_penalty_coef * (2 * (metrics.get("sampler_gap") or 0) + LEAST_LEAD)
        return any(sum(map(abs, sample.weights)) > noise * len(sample.weights) for sample in samples)
    return any(any(sample.weights) for sample in samples)


class Movement:
    """Of the weight with the largest gradient, so that the whole adapter need not be copied."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
        self._weight = list(gradients)[int(torch.stack(torch._foreach_norm(list(gradients.values()))).argmax())]
        self._before = self._weight.detach().clone()

    def is_beyond_decay(self, rate: float, decay: float) -> bool:
        return is_beyond_scaling(self._before, self._weight.detach(), 1 - rate * decay, rate)


def is_beyond_scaling(before: Tensor, after: Tensor, factor: float, rate: float, steps: int = 1) -> bool:
    rounding = 2 * steps * torch.finfo(before.dtype).eps * before.abs()
    return bool(((after - factor * before).abs() > rounding + LEAST_MOVE * rate).any())
