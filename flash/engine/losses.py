"""The losses, each a function from log-probs to one loss for each token. A step's loss is their mean."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from flash.core.sample import Sample
from flash.engine.forward.base import Forward

RATIO_CAP = 2.0


class LossInputs(NamedTuple):
    """One value for each trained token. Only `trainer_logprobs` has a gradient."""

    trainer_logprobs: Tensor
    sampler_logprobs: Tensor | None
    advantages: Tensor


def cross_entropy(inputs: LossInputs) -> Tensor:
    """The weighted negative log-likelihood."""
    return -inputs.advantages * inputs.trainer_logprobs


def importance_sampling(inputs: LossInputs) -> Tensor:
    """The policy gradient, with a truncated ratio that corrects for the sampler's log-probs not being the trainer's."""
    assert inputs.sampler_logprobs is not None
    ratio = (inputs.trainer_logprobs.detach() - inputs.sampler_logprobs).exp().clamp(max=RATIO_CAP)
    return -inputs.advantages * ratio * inputs.trainer_logprobs


# Samples whose weights are all zero are not run, so a loss must be zero where the advantage is.
LOSSES: dict[str, Callable[[LossInputs], Tensor]] = {
    "cross_entropy": cross_entropy,
    "importance_sampling": importance_sampling,
}


def add_gradients(forward: Forward, samples: Sequence[Sample], loss: str, temperature: float, divisor: int) -> Tensor:
    """Adds to the adapter's gradients. Returns the loss, and the sum of the log-probs' distances from the sampler's.

    Stale tokens have no part in that sum: they would differ by the updates since, also where all is well.
    """
    sums = torch.zeros(2, dtype=torch.float64, device=forward.policy.device)
    for members, states in forward.passes(samples):
        sums += backward_pass(forward, [samples[index] for index in members], states, loss, temperature, divisor)
    return sums


def backward_pass(
    forward: Forward, packed: Sequence[Sample], states: Tensor, loss: str, temperature: float, divisor: int
) -> Tensor:
    """`add_gradients` for one pass, which held `packed` and gave `states`."""
    sums = torch.zeros(2, dtype=torch.float64, device=forward.policy.device)
    advantages = forward.to_device(np.concatenate([sample.weights for sample in packed]), np.float32)
    sampled = None
    if packed[0].sampler_logprobs is not None:
        sampled = forward.to_device(np.concatenate([one.sampler_logprobs or [] for one in packed]), np.float32)
        fresh = forward.to_device(np.concatenate([np.arange(len(one.trained)) >= one.stale for one in packed]))
    # Each chunk is differentiated as soon as it is made, so its logits are neither kept nor computed twice.
    gradient = torch.empty_like(states)
    for chunk in forward.chunks(packed):
        rows = chunk.rows
        chunk_states = states[rows].detach().requires_grad_()
        logprobs = forward.score(chunk_states, chunk, temperature)
        inputs = LossInputs(logprobs, None if sampled is None else sampled[rows], advantages[rows])
        value = LOSSES[loss](inputs).sum() / divisor
        value.backward()  # It also reaches an adapter on the head.
        gradient[rows] = cast(Tensor, chunk_states.grad)
        sums[0].add_(value.detach())
        if inputs.sampler_logprobs is not None:
            sums[1].add_((logprobs.detach() - inputs.sampler_logprobs).abs().where(fresh[rows], 0).sum())
    states.backward(gradient)
    return sums
