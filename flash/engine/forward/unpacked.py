"""The plain forward pass, against which every other is checked."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from flash.core.sample import Sample
from flash.engine.forward.base import Forward


class UnpackedForward(Forward):
    """One sequence at a time, through the model as it is. Its states are the logits themselves."""

    packs = False

    def __post_init__(self) -> None:
        self._picks_rows = "logits_to_keep" in inspect.signature(self.policy.model.forward).parameters
        self._layers = [one for one in self.policy.model.modules() if isinstance(one, GradientCheckpointingLayer)]
        if self.plan.recompute:
            self.policy.model.gradient_checkpointing_enable({"use_reentrant": False})
            for layer in self._layers:
                layer._gradient_checkpointing_func = partial(_recomputed, layer)

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        for index, sample in enumerate(samples):
            tokens = np.array([sample.inputs])
            rows = self.to_device(sample.trained) - 1
            positions = self.policy.multimodal.positions(tokens.shape[1], sample.images)[:, None]
            inputs = self.policy.inputs(tokens, positions, [sample.images], sample.latent) | self._of_loops()
            if not self.policy.multimodal.has_mrope:  # Not every architecture takes them.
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
        """transformers checkpoints only layers in training mode. Their children stay out of it."""
        for layer in self._layers:
            layer.training = on


def _recomputed(layer: GradientCheckpointingLayer, call: Callable[..., Any], *arguments: Any) -> Any:
    layer.training = False  # Some layers hold their dropout themselves.
    try:
        return checkpoint(call, *arguments, use_reentrant=False)
    finally:
        layer.training = True
