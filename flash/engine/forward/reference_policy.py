"""The reference model of a KL penalty: the same model, with its adapter off or with the one that it started from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from flash.core.sample import Sample
from flash.engine.forward.base import Forward


class ReferencePolicy(Forward):
    """For scoring only. It borrows the policy's layers, so the base's weights are held once."""

    def __init__(self, forward: Forward, adapter: Path | None) -> None:
        super().__init__(forward.policy, forward.plan, forward.tick)
        self._forward = forward
        self.packs = forward.packs
        stored = forward.policy.stored_weights(adapter) if adapter else {}
        self._aside = {
            weight: stored[weight].to(weight.detach()) if adapter else torch.zeros_like(weight)
            for weight in forward.policy.trainable().values()
        }

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        self._swap()
        try:
            yield from self._forward.passes(samples)
        finally:
            self._swap()

    def logits(self, states: Tensor) -> Tensor:
        return self._forward.logits(states)

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return self._forward.logprobs(states, targets, temperature)

    def _swap(self) -> None:
        for weight, other in self._aside.items():
            weight.data, self._aside[weight] = other, weight.data
