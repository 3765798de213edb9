"""The ways through a model's own layers, in tree packs or one sequence at a time, and the choice of a way."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from flash.core.sample import Sample
from flash.engine import attention
from flash.engine.packs import Pack, make_packs
from flash.engine.passes import Forward, logprobs_of
from flash.engine.policy import Policy
from flash.engine.sharding import gathered
from flash.plan.shapes import TREE_FAMILIES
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
            tokens, rows = self.to_device([sample.inputs]), self.to_device(sample.trained) - 1
            self._set_recomputing(self.plan.recompute)
            with self.policy.autocast():
                if self._picks_rows:
                    logits = self.policy.model(tokens, use_cache=False, logits_to_keep=rows).logits[0]
                else:
                    logits = self.policy.model(tokens, use_cache=False).logits[0, rows]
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


class TreeForward(Forward):
    def __init__(self, policy: Policy, plan: Plan, tick: Callable[[], None] = lambda: None) -> None:
        super().__init__(policy, plan, tick)
        policy.model.set_attn_implementation(attention.IMPLEMENTATION)
        self._head = policy.model.get_output_embeddings().weight
        self._layer: Callable[..., Tensor] = torch.compile(_layer, fullgraph=True) if plan.compile else _layer
        self._head_logprobs = torch.compile(_head_logprobs, fullgraph=True) if plan.compile else _head_logprobs
        if plan.recompute:
            self._layer = partial(checkpoint, self._layer, use_reentrant=False)
        # Sharded weights are gathered outside of what is compiled and recomputed.
        self._layers = [gathered(layer, partial(self._through, layer)) for layer in policy.model.model.layers]
        self._body = gathered(policy.model, lambda states: states())

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        for pack in make_packs(samples, self.plan.pack_tokens):
            with self.policy.autocast():
                states = self._body(partial(self._states, pack))
            self.tick()
            yield pack.members, states

    def logits(self, states: Tensor) -> Tensor:
        return linear(states, self._head)

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        self._any_length(0, states, targets)
        return self._head_logprobs(states, self._head, targets, temperature)

    def _states(self, pack: Pack) -> Tensor:
        body = self.policy.model.model
        layout = [self.to_device(x) for x in (pack.paths, pack.segment_bounds, pack.path_bounds)]
        longest = torch.tensor([np.diff(pack.segment_bounds).max(), np.diff(pack.path_bounds).max()])
        tree = attention.Tree(layout[0], layout[1], layout[2], longest)
        # With a gradient asked of its input too, the first layer shares the others' compiled graph.
        hidden = body.embed_tokens(self.to_device(pack.tokens[None])).requires_grad_(torch.is_grad_enabled())
        rotation = body.rotary_emb(hidden, self.to_device(pack.positions[None]))
        self._any_length(0, *layout)
        for layer in self._layers:
            hidden = layer(hidden, rotation, tree)
        return body.norm(hidden[0].index_select(0, self.to_device(pack.predictors)))

    def _through(self, layer: Any, hidden: Tensor, rotation: tuple[Tensor, Tensor], tree: attention.Tree) -> Tensor:
        self._any_length(1, hidden, *rotation)
        return self._layer(layer, hidden, rotation, tree)

    def _any_length(self, dimension: int, *tensors: Tensor) -> None:
        """Compile once for packs of every length, so that none is padded."""
        if self.plan.compile:
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def _layer(layer: Any, hidden: Tensor, rotation: tuple[Tensor, Tensor], tree: attention.Tree) -> Tensor:
    return layer.forward(hidden, position_embeddings=rotation, tree=tree)


def _head_logprobs(states: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return logprobs_of(linear(states, head), targets, temperature)


def why_no_tree(policy: Policy) -> str | None:
    """Why this model cannot share prefixes, or None when it can."""
    config = policy.model.config
    if config.model_type not in TREE_FAMILIES:
        return f"tree packs do not cover the `{config.model_type}` architecture"
    if getattr(config, "sliding_window", None):
        return "tree packs do not cover sliding-window attention"
    return None


def can_fuse(policy: Policy) -> bool:
    """Whether the fused layers compute what this model's own do. They also need its weights whole."""
    adapted = [layer for _, layer in policy.adapted_layers()]
    return (
        policy.shape.fuses
        and type(policy.model).__module__.startswith("transformers.models.")
        and policy.model.config.hidden_act == "silu"
        and not any(isinstance(weight, DTensor) for weight in policy.model.parameters())
        and len({layer.scaling["default"] for layer in adapted}) <= 1
        and not any(layer.lora_variant or layer.lora_bias["default"] for layer in adapted)
    )


def make_forward(policy: Policy, plan: Plan, tick: Callable[[], None] = lambda: None) -> Forward:
    if why_no_tree(policy):
        return ReferenceForward(policy, plan, tick)
    if plan.compile and policy.device.type == "cuda" and can_fuse(policy):
        from flash.engine.fused.forward import FusedForward  # It needs Triton, which a CPU's torch lacks.

        return FusedForward(policy, plan, tick)
    return TreeForward(policy, plan, tick)
