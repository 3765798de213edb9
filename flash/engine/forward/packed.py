"""Tree packs through a model's own layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from flash.core.sample import Sample
from flash.engine.forward import attention, gated_deltanet
from flash.engine.forward.base import Forward, logprobs_of
from flash.engine.model.fsdp import gathered
from flash.engine.model.policy import Policy
from flash.engine.packing import Pack, make_packs
from flash.plan.work import Plan


class PackedForward(Forward):
    """The model runs as its makers wrote it. It hands the tree down to each layer, and so to its attention."""

    def __init__(self, policy: Policy, plan: Plan, tick: Callable[[], None] = lambda: None) -> None:
        super().__init__(policy, plan, tick)
        model = policy.model
        shape = policy.shape
        attention.install(model)
        gated_deltanet.install(model)
        for layer in model.get_decoder().modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(_dispatch, layer)
        self._head = model.get_output_embeddings().weight
        self._cap = getattr(model.config, "final_logit_softcapping", None)
        self._forks = shape.state_width > 0
        self._compiles = plan.compile and shape.fastest != "eager"
        # Linear attention runs between two compiled graphs.
        self._compiled = torch.compile(_layer, fullgraph=not self._forks) if self._compiles else _layer
        self._head_logprobs = torch.compile(_head_logprobs, fullgraph=True) if self._compiles else _head_logprobs
        self._body = gathered(model, lambda states: states())

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        for pack in make_packs(samples, self.plan.pack_tokens):
            with self.policy.autocast():
                states = self._body(partial(self._states, pack))
            self.tick()
            yield pack.members, states

    def logits(self, states: Tensor) -> Tensor:
        return _head(states, self._head, self._cap)

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        self._any_length(0, states, targets)
        return self._head_logprobs(states, self._head, self._cap, targets, temperature)

    def _states(self, pack: Pack) -> Tensor:
        sight = self.policy.multimodal
        positions = []
        images = []
        for owner, start, end in zip(pack.owners, pack.segment_bounds, pack.segment_bounds[1:], strict=False):
            shared = pack.positions[start]
            positions.append(sight.positions(shared + end - start, owner.images)[:, shared:])
            images += [replace(one, at=start + one.at - shared) for one in owner.images if one.at >= shared]
        latents = np.repeat([owner.latent for owner in pack.owners], np.diff(pack.segment_bounds))
        inputs = self.policy.inputs(pack.tokens[None], np.concatenate(positions, axis=1)[:, None], [images], latents)
        reach = None
        if images and sight.both_ways:
            reach = pack.positions.copy()
            for one in images:
                reach[one.at : one.at + one.length] = reach[one.at + one.length - 1]
            del inputs["token_type_ids"]
        layout = [self.to_device(x) for x in (pack.paths, pack.segment_bounds, pack.path_bounds)]
        self._any_length(0, *layout)
        longest = torch.tensor([np.diff(pack.segment_bounds).max(), np.diff(pack.path_bounds).max()])
        tree = attention.Tree(
            layout[0], layout[1], layout[2], longest, None if reach is None else self.to_device(reach)
        )
        inputs |= {"forks": gated_deltanet.Forks(pack, self.to_device)} if self._forks else {}
        # transformers takes a mask of four dimensions as it is, and builds none of its own.
        unused = self._head.new_ones(1, 1, 1, 1, dtype=torch.bool)
        output = self.policy.model.base_model(
            **inputs, **self._of_loops(), attention_mask=unused, use_cache=False, tree=tree, through=self._through
        )
        return output.last_hidden_state[0].index_select(0, self.to_device(pack.predictors))

    def _through(self, layer: Any, hidden: Tensor, *arguments: Any, **named: Any) -> Tensor:
        run: Callable[..., Tensor] = _layer
        if self._compiles and named["tree"].reach is None:
            run = self._compiled
            named = {key: named[key] for key in _FOR_COMPILED if key in named}
            if torch.is_grad_enabled() and not hidden.requires_grad:  # The first layer then shares the others' graph.
                hidden = hidden.detach().requires_grad_()
            self._any_length(1, hidden, *named["position_embeddings"])
        if self.plan.recompute:
            return checkpoint(partial(run, layer, **named), hidden, *arguments, use_reentrant=False)
        return run(layer, hidden, *arguments, **named)

    def _any_length(self, dimension: int, *tensors: Tensor) -> None:
        """Compile once for packs of every length, so that none is padded."""
        if self._compiles:
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)


_FOR_COMPILED = ("position_embeddings", "tree", "forks")


def _dispatch(layer: Any, *arguments: Any, through: Callable[..., Tensor] | None = None, **named: Any) -> Tensor:
    """Inside the layer's hooks, so that sharded weights are gathered outside of what is compiled and recomputed."""
    return (through or _layer)(layer, *arguments, **named)


def _layer(layer: Any, *arguments: Any, **named: Any) -> Tensor:
    return type(layer).forward(layer, *arguments, **named)


def _head(states: Tensor, head: Tensor, cap: float | None) -> Tensor:
    logits = linear(states, head)
    return (logits / cap).tanh() * cap if cap else logits


def _head_logprobs(states: Tensor, head: Tensor, cap: float | None, targets: Tensor, temperature: float) -> Tensor:
    return logprobs_of(_head(states, head, cap), targets, temperature)
