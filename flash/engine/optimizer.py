"""One adapter's AdamW: gradient clipping, the update, and the state that a checkpoint holds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# AdamW moves a weight by about the learning rate. This share of it is no more than rounding, or a gradient of nothing.
LEAST_MOVE = 1e-3


class AdamParams(NamedTuple):
    """The settings of one update."""

    learning_rate: float
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0


class OptimResult(NamedTuple):
    """What an update did. `grad_norm` is from before clipping."""

    grad_norm: float
    applied: bool = False
    moved: bool = False
    """Whether a weight changed by more than weight decay explains."""


class AdapterOptimizer:
    """AdamW over named weights."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self.weights = weights
        self._adamw = torch.optim.AdamW(weights.values(), fused=True)

    def step(self, params: AdamParams, skip: bool = False) -> OptimResult:
        """Applies the gradients if they are finite, and clears them."""
        weights = list(self.weights.values())
        norm = torch.nn.utils.clip_grad_norm_(weights, params.max_grad_norm).item()
        result = OptimResult(norm)
        if norm and math.isfinite(norm) and not skip:  # With no gradient, momentum alone would move the weights.
            self._adamw.param_groups[0].update(lr=params.learning_rate, weight_decay=params.weight_decay)
            # Only one weight is watched, so that the whole adapter need not be copied.
            watched = with_largest_gradient(weights).detach()
            before = watched.clone()
            self._adamw.step()
            decay = 1 - params.learning_rate * params.weight_decay
            moved = is_beyond_scaling(before, watched, decay, params.learning_rate)
            result = OptimResult(norm, applied=True, moved=moved)
        self._adamw.zero_grad()
        return result

    def state_dict(self) -> dict[str, Tensor]:
        """A copy on the host, with keys such as `WEIGHT/exp_avg`."""
        return {
            f"{name}/{part}": tensor.to("cpu", copy=True)
            for name, weight in self.weights.items()
            for part, tensor in self._adamw.state.get(weight, {}).items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Takes what `state_dict` gave."""
        self._adamw.state.clear()
        for key, tensor in state.items():
            name, _, part = key.rpartition("/")
            weight = self.weights[name]
            self._adamw.state[weight][part] = tensor.to(weight.device, copy=True)


def with_largest_gradient(weights: Sequence[Tensor]) -> Tensor:
    """The weight whose gradient has the largest norm."""
    gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
    norms = torch.stack(torch._foreach_norm(list(gradients.values())))
    return list(gradients)[int(norms.argmax())]


def is_beyond_scaling(before: Tensor, after: Tensor, factor: float, rate: float, steps: int = 1) -> bool:
    """Whether `after` is more than `before` times `factor`, which is all that weight decay does."""
    rounding = 2 * steps * torch.finfo(before.dtype).eps * before.abs()
    return bool(((after - factor * before).abs() > rounding + LEAST_MOVE * rate).any())
