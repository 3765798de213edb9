"""The one loss of all three algorithms:

loss = -sum(weight * stop_gradient(min(p / p_sampler, 2)) * log p) / N
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from flash.core.sample import Sample
from flash.engine.forward.base import Forward

RATIO_CAP = 2.0


class Loss(NamedTuple):
    value: float
    sampler_gap: float | None
    """The mean distance between the sampler's and the trainer's log-prob of a sampled token."""


def accumulate_gradients(forward: Forward, samples: Sequence[Sample], temperature: float = 1.0) -> Loss:
    """Add the gradient of the loss over `samples`, one step's worth, to the adapter's."""
    active, trained_tokens = active_samples(samples)
    return summary(active, *add_gradients(forward, active, temperature, trained_tokens).tolist())


class HeadStart:
    """Gradients of a step's first Samples, taken before N is known."""

    def __init__(self, forward: Forward, temperature: float) -> None:
        self._forward, self._temperature = forward, temperature
        self._sums = torch.zeros(2, dtype=torch.float64, device=forward.policy.device)
        self.taken: dict[int, Sample] = {}
        """By identity, since two answers can be equal."""

    def add(self, samples: Sequence[Sample]) -> None:
        if active := [sample for sample in samples if any(sample.weights)]:
            self._sums += add_gradients(self._forward, active, self._temperature, 1)
            self.taken |= {id(sample): sample for sample in active}

    def finish(self, samples: Sequence[Sample]) -> Loss:
        """As `accumulate_gradients` of all the step's `samples`, among which are those that were added."""
        active, trained_tokens = active_samples(samples)
        weights = self._forward.policy.trainable().values()
        torch._foreach_div_([weight.grad for weight in weights if weight.grad is not None], trained_tokens)
        self._sums[0] /= trained_tokens
        if rest := [sample for sample in active if id(sample) not in self.taken]:
            self._sums += add_gradients(self._forward, rest, self._temperature, trained_tokens)
        return summary(active, *self._sums.tolist())


def active_samples(samples: Sequence[Sample]) -> tuple[list[Sample], int]:
    """Those that need a pass, and N."""
    # Samples without weight count in N but need no pass. One is run regardless, so that the gap is always measured.
    active = [sample for sample in samples if any(sample.weights)] or list(samples[:1])
    return active, sum(len(sample.trained) for sample in samples)


def summary(active: Sequence[Sample], total: float, gap: float) -> Loss:
    compared = sum(len(sample.trained) for sample in active)
    return Loss(total, None if active[0].sampler_logprobs is None else gap / compared)


def add_gradients(forward: Forward, samples: Sequence[Sample], temperature: float, trained_tokens: int) -> torch.Tensor:
    """For a part of a step. Returns its share of the loss, and the sum of its distances from the sampler."""
    sampled = samples[0].sampler_logprobs is not None
    total, gap = sums = torch.zeros(2, dtype=torch.float64, device=forward.policy.device)
    for members, states in forward.passes(samples):
        held = [samples[index] for index in members]
        weights = forward.to_device(np.concatenate([sample.weights for sample in held]), np.float32)
        if sampled:
            expected = forward.to_device(np.concatenate([s.sampler_logprobs or [] for s in held]), np.float32)
        # Each chunk is differentiated as soon as it is made, so its logits are neither kept nor computed twice.
        gradient = torch.empty_like(states)
        for chunk in forward.chunks(held):
            rows = chunk.rows
            own = states[rows].detach().requires_grad_()
            logprobs = forward.score(own, chunk, temperature)
            weight = weights[rows]
            if sampled:
                difference = logprobs.detach() - expected[rows]
                weight = weight * difference.exp().clamp(max=RATIO_CAP)
                gap += difference.abs().sum()
            loss = -(weight * logprobs).sum() / trained_tokens
            (gradient[rows],) = torch.autograd.grad(loss, own)
            total += loss.detach()
        states.backward(gradient)
    return sums
