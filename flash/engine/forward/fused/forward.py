"""Tree packs through fused layers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from flash.core.sample import Sample
from flash.engine.forward.base import Forward
from flash.engine.forward.fused.layer import Layer, PackLayout, SavedActivations
from flash.engine.forward.fused.projection import rows_like
from flash.engine.kernels import attention_tiles
from flash.engine.kernels.cross_entropy import Logprobs
from flash.engine.kernels.rowwise import Heads
from flash.engine.model.policy import Policy
from flash.engine.packing import Pack, make_packs
from flash.plan.work import Plan


class FusedForward(Forward):
    def __init__(self, policy: Policy, plan: Plan, tick: Callable[[], None] = lambda: None) -> None:
        super().__init__(policy, plan, tick)
        config = policy.model.config
        self._body = policy.model.model
        size = self._body.layers[0].self_attn.head_dim
        self._heads = Heads(config.num_attention_heads, config.num_key_value_heads, size)
        self._layers = [Layer(module, self._heads) for module in self._body.layers]
        self._copies = [pair for layer in self._layers for one in layer.projections for pair in one.copies()]
        self._head = policy.model.get_output_embeddings().weight
        on_hopper = self._head.is_cuda and torch.cuda.get_device_capability()[0] == 9
        self._tilings = attention_tiles.HOPPER if on_hopper else attention_tiles.OTHERS

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        if self._copies:
            places, weights = zip(*self._copies, strict=True)
            with torch.no_grad():
                torch._foreach_copy_(places, weights)
        for pack in make_packs(samples, self.plan.pack_tokens, copied_paths=False):
            hidden = self._body.embed_tokens(self.to_device(pack.tokens)).requires_grad_(torch.is_grad_enabled())
            hidden = _Stack.apply(hidden, self._layers, self._layout(pack), self.plan.recompute)
            self.tick()
            yield pack.members, self._body.norm(hidden.index_select(0, self.to_device(pack.predictors)))

    def logits(self, states: Tensor) -> Tensor:
        return linear(states, self._head)

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return Logprobs.apply(states, self._head, targets, temperature)

    def _layout(self, pack: Pack) -> PackLayout:
        in_fp32 = self._head.new_empty(0, dtype=torch.float32)
        cos, sin = self._body.rotary_emb(in_fp32, self.to_device(pack.positions[None]))
        half = self._heads.size // 2
        rotation = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
        return PackLayout(rotation, attention_tiles.tiles_of(pack, self._heads, self._tilings, self.to_device))


class _Stack(torch.autograd.Function):
    """All the layers. Their backward pass adds to the adapter's gradients by itself."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layers: list[Layer], layout: PackLayout, recompute: bool) -> Tensor:
        ctx.layers = layers
        ctx.layout = layout
        ctx.kept = []
        hidden = hidden.detach()
        update = None
        for layer in layers:
            kept = layer.begin(hidden, update, layout)
            if ctx.needs_input_grad[0]:
                ctx.kept.append(kept.hidden if recompute else kept)
            hidden = kept.middle
            update = layer.update(kept)
            del kept
        return hidden if update is None else hidden + update

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[None, ...]:
        count, width = of_output.shape
        gradient = rows_like(of_output, count, width + max(x.rank for layer in ctx.layers for x in layer.projections))
        gradient[:, :width] = of_output
        for layer in reversed(ctx.layers):
            kept = ctx.kept.pop()
            kept = kept if isinstance(kept, SavedActivations) else layer.recompute(kept, ctx.layout)
            layer.backward(gradient, kept, ctx.layout, first=not ctx.kept)
        return None, None, None, None
