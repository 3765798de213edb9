"""What every forward pass offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from flash.core.sample import Sample
from flash.engine.forward.token_masks import apply_token_masks
from flash.engine.model.policy import Policy
from flash.plan.work import Plan

# Logits that are held in fp32, several times over, are made for this many times fewer tokens.
WHOLE_LOGITS = 8


class Chunk(NamedTuple):
    """Some of a pass's trained tokens."""

    rows: slice
    targets: Tensor
    allowed: list[bytes] | None


@dataclass(eq=False)
class Forward(ABC):
    """Runs Samples up to one row of *states* for each trained token. Logits are made from a chunk of rows at a time."""

    policy: Policy
    plan: Plan
    tick: Callable[[], None] = lambda: None
    loop_weights: Sequence[float] = ()
    """The share of a token's credit that each loop's prediction gets. With any, a row of states is one for each."""

    packs = True
    """Whether a pass holds a tree pack, and not one sequence."""

    def __post_init__(self) -> None:  # noqa: B027
        """Makes the model ready for this kind of pass."""

    @abstractmethod
    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        """For each pass through the model, which Samples it held and their states."""

    def members(self, samples: Sequence[Sample]) -> list[list[int]]:
        """Which Samples each of `passes` would hold."""
        return [[index] for index in range(len(samples))]

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return logprobs_of(self.logits(states), targets, temperature)

    def chunks(self, samples: Sequence[Sample], whole_logits: bool = False) -> Iterator[Chunk]:
        """Of the states of one pass, which held `samples`."""
        targets = self.to_device(np.concatenate([sample.targets for sample in samples]))
        allowed = [mask for sample in samples for mask in sample.allowed or ()]
        whole_logits |= self.policy.adapts_head and targets.is_cuda  # The plan counts on the fused kernel there.
        fewer = (WHOLE_LOGITS if whole_logits or allowed else 1) * (len(self.loop_weights) or 1)
        size = max(1, self.plan.chunk_tokens // fewer)
        for rows in (slice(start, start + size) for start in range(0, len(targets), size)):
            yield Chunk(rows, targets[rows], allowed[rows] or None)

    def score(self, states: Tensor, chunk: Chunk, temperature: float) -> Tensor:
        """The log-probs of a chunk's targets, from its rows of states."""
        if states.dim() == 3:
            each = torch.stack([self.score(one.contiguous(), chunk, temperature) for one in states.unbind(1)], dim=1)
            spread = each @ each.new_tensor(self.loop_weights)
            # The value is that of the last loop, which was sampled from. The gradient is that of all.
            return each[:, -1].detach() + (spread - spread.detach())
        if chunk.allowed:
            return logprobs_of(apply_token_masks(self.logits(states), chunk.allowed), chunk.targets, temperature)
        return self.logprobs(states, chunk.targets, temperature)

    def to_device(self, values: Any, dtype: Any = None) -> Tensor:
        return self.policy.to_device(values, dtype)

    def _of_loops(self) -> dict[str, bool]:
        """What to ask of the model. Scoring needs only the last loop."""
        return {"every_loop": True} if self.loop_weights and torch.is_grad_enabled() else {}


def logprobs_of(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """In fp32."""
    scaled = logits.float() if temperature == 1 else logits.float() / temperature
    return -cross_entropy(scaled, targets, reduction="none")
