"""What every way through a model offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from flash.core.sample import Sample
from flash.engine.policy import Policy
from flash.plan.work import Plan


class Forward(ABC):
    """Runs Samples up to one row of *states* for each trained token. Logits are made from a chunk of rows at a time."""

    packs = True
    """Whether a pass holds a tree pack, and not one sequence."""

    def __init__(self, policy: Policy, plan: Plan, tick: Callable[[], None] = lambda: None) -> None:
        self.policy, self.plan, self.tick = policy, plan, tick

    @abstractmethod
    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        """For each pass through the model, which Samples it held and their states."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return logprobs_of(self.logits(states), targets, temperature)

    def to_device(self, values: Any, dtype: Any = None) -> Tensor:
        tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
        # From pinned memory the copy does not wait for the card, so the next pass is queued while one runs.
        return tensor.pin_memory().cuda(non_blocking=True) if self.policy.device.type == "cuda" else tensor


def logprobs_of(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return -cross_entropy(scaled, targets, reduction="none")
