"""One sequence at a time, through the model as it is. Every other way is checked against this one."""

import inspect
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from flash.core.sample import Sample
from flash.engine.passes import Forward
from flash.engine.policy import Policy
from flash.plan.work import Plan


class ReferenceForward(Forward):
    packs = False

    def __init__(self, policy: Policy, plan: Plan, tick: Callable[[], None] = lambda: None) -> None:
        super().__init__(policy, plan, tick)
        self._picks_rows = "logits_to_keep" in inspect.signature(policy.model.forward).parameters
        if plan.recompute:
            policy.model.gradient_checkpointing_enable({"use_reentrant": False})

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        for index, sample in enumerate(samples):
            tokens, rows = np.array([sample.inputs]), self.to_device(sample.trained) - 1
            positions = self.policy.sight.positions(tokens.shape[1], sample.images)[:, None]
            inputs = self.policy.inputs(tokens, positions, [sample.images], sample.latent) | self._of_loops()
            if not self.policy.sight.on_a_grid:  # Not every architecture takes them.
                del inputs["position_ids"]
            self._set_recomputing(self.plan.recompute)
            with self.policy.autocast():
                if self._picks_rows:
                    logits = self.policy.model(**inputs, use_cache=False, logits_to_keep=rows).logits[0]
                else:
                    logits = self.policy.model(**inputs, use_cache=False).logits[0, rows]
            self._set_recomputing(False)
            self.tick()
            yield [index], logits

    def logits(self, states: Tensor) -> Tensor:
        return states

    def _set_recomputing(self, on: bool) -> None:
        # transformers recomputes only layers in training mode. Their children, which hold the dropout, stay as is.
        for module in self.policy.model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.training = on
