"""Tree packs through a model's own layers."""

from collections.abc import Callable, Iterator, Sequence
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
from flash.engine.forward.base import Forward
from flash.engine.kernels.toolchain import compile_setting
from flash.engine.model.fsdp import gathered
from flash.engine.packing import Pack, make_packs


class PackedForward(Forward):
    """The model runs as its makers wrote it. It hands the tree down to each layer, and so to its attention."""

    def __post_init__(self) -> None:
        model = self.policy.model
        shape = self.policy.shape
        attention.install(model)
        gated_deltanet.install(model)
        for layer in model.get_decoder().modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(_dispatch, layer)
        self._head = model.get_output_embeddings().weight
        self._softcap = getattr(model.config, "final_logit_softcapping", None)
        self._fuses_logprobs = self._head.is_cuda and (self.plan.compile or compile_setting() is not False)
        self._has_deltanet = shape.state_width > 0
        self._compiles = self.plan.compile and shape.traceable
        # Linear attention runs between two compiled graphs.
        self._compiled = torch.compile(_layer, fullgraph=not self._has_deltanet) if self._compiles else _layer
        self._body = gathered(model, lambda states: states())

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        for pack in self._packs(samples):
            with self.policy.autocast():
                states = self._body(partial(self._states, pack))
            self.tick()
            yield pack.members, states

    def members(self, samples: Sequence[Sample]) -> list[list[int]]:
        return [pack.members for pack in self._packs(samples)]

    def logits(self, states: Tensor) -> Tensor:
        if self.policy.adapts_head:
            with self.policy.autocast():
                logits = self.policy.model.get_output_embeddings()(states)
        else:
            logits = linear(states, self._head)
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        if not self._fuses_logprobs or self.policy.adapts_head:  # The kernel is for a frozen head.
            return super().logprobs(states, targets, temperature)
        from flash.engine.kernels.cross_entropy import FusedLogprobs  # It needs Triton, which a CPU's torch lacks.

        return FusedLogprobs.apply(states, self._head, self._softcap, targets, temperature)

    def _packs(self, samples: Sequence[Sample]) -> list[Pack]:
        return make_packs(samples, self.plan.pack_tokens)

    def _model_inputs(self, pack: Pack) -> dict[str, Any]:
        positions = []
        for owner, start, end in zip(pack.owners, pack.segment_bounds, pack.segment_bounds[1:], strict=False):
            shared = pack.positions[start]
            positions.append(self.policy.multimodal.positions(shared + end - start, owner.images)[:, shared:])
        latents = np.repeat([owner.latent for owner in pack.owners], np.diff(pack.segment_bounds))
        return self.policy.inputs(pack.tokens[None], np.concatenate(positions, axis=1)[:, None], [pack.images], latents)

    def _states(self, pack: Pack) -> Tensor:
        inputs = self._model_inputs(pack)
        reach = None
        if pack.images and self.policy.multimodal.bidirectional_images:
            last = pack.positions.copy()
            for one in pack.images:
                last[one.at : one.at + one.length] = last[one.at + one.length - 1]
            reach = self.to_device(last)
            del inputs["token_type_ids"]
        paths, segment_bounds, path_bounds = map(self.to_device, (pack.paths, pack.segment_bounds, pack.path_bounds))
        self._mark_dynamic(0, paths, segment_bounds, path_bounds)
        longest = torch.tensor([np.diff(pack.segment_bounds).max(), np.diff(pack.path_bounds).max()])
        tree = attention.Tree(paths, segment_bounds, path_bounds, longest, reach)
        if self._has_deltanet:
            inputs["forks"] = gated_deltanet.Forks(pack, self.to_device)
        # transformers takes a mask of four dimensions as it is, and builds none of its own.
        unused = self._head.new_ones(1, 1, 1, 1, dtype=torch.bool)
        output = self.policy.model.base_model(
            **inputs, **self._of_loops(), attention_mask=unused, use_cache=False, tree=tree, through=self._through
        )
        return output.last_hidden_state[0].index_select(0, self.to_device(pack.predictors))

    def _through(self, layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        run: Callable[..., Tensor] = _layer
        if self._compiles and kwargs["tree"].reach is None:
            run = self._compiled
            kwargs = {key: kwargs[key] for key in _FOR_COMPILED if key in kwargs}
            if torch.is_grad_enabled() and not hidden.requires_grad:  # The first layer then shares the others' graph.
                hidden = hidden.detach().requires_grad_()
            self._mark_dynamic(1, hidden, *kwargs["position_embeddings"])
        if self.plan.recompute:
            return checkpoint(partial(run, layer, **kwargs), hidden, *args, use_reentrant=False)
        return run(layer, hidden, *args, **kwargs)

    def _mark_dynamic(self, dimension: int, *tensors: Tensor) -> None:
        """Compile once for packs of every length, so that none is padded."""
        if self._compiles:
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)


_FOR_COMPILED = ("position_embeddings", "tree", "forks")


def _dispatch(layer: Any, *args: Any, through: Callable[..., Tensor] | None = None, **kwargs: Any) -> Tensor:
    """Inside the layer's hooks, so that sharded weights are gathered outside of what is compiled and recomputed."""
    return (through or _layer)(layer, *args, **kwargs)


def _layer(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    return type(layer).forward(layer, *args, **kwargs)
