"""Tree packs through fused decoder layers, whose forward and backward passes are written by hand."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from flash.core.sample import Sample
from flash.engine.forward.base import Forward
from flash.engine.forward.fused.linear import FusedLinear, rows_like
from flash.engine.kernels import attention_tiles
from flash.engine.kernels.attention_tiles import Heads, Tiles
from flash.engine.kernels.cross_entropy import FusedLogprobs
from flash.engine.kernels.rms_norm import add_rms_norm, rms_norm_backward
from flash.engine.kernels.rope import rope, rope_backward
from flash.engine.kernels.swiglu import swiglu, swiglu_backward
from flash.engine.kernels.tree_attention import attend, attend_backward
from flash.engine.packing import Pack, make_packs


class _PackLayout(NamedTuple):
    """What all layers need to know of a pack."""

    cos_sin: Tensor
    """For each token, its cosines and then its sines."""
    tiles: Tiles


class FusedForward(Forward):
    """It follows the policy's active adapter. A switch lays the layers' weights out again, which copies them once."""

    def __post_init__(self) -> None:
        config = self.policy.model.config
        self._body = self.policy.model.model
        head_dim = self._body.layers[0].self_attn.head_dim
        self._heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_dim)
        self._head = self.policy.model.get_output_embeddings().weight
        on_hopper = self._head.is_cuda and torch.cuda.get_device_capability()[0] == 9
        self._tilings = attention_tiles.HOPPER if on_hopper else attention_tiles.OTHERS
        self._fuse_layers()

    def passes(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], Tensor]]:
        if self._fused_for != (self.policy.active, self.policy.adapters):
            self._fuse_layers()
        self._copy_adapter()
        for pack in make_packs(samples, self.plan.pack_tokens, copied_paths=False):
            hidden = self._body.embed_tokens(self.to_device(pack.tokens)).requires_grad_(torch.is_grad_enabled())
            hidden = _Stack.apply(hidden, self._layers, self._layout(pack), self.plan.recompute)
            self.tick()
            yield pack.members, self._body.norm(hidden.index_select(0, self.to_device(pack.predictors)))

    def logits(self, states: Tensor) -> Tensor:
        return linear(states, self._head)

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return FusedLogprobs.apply(states, self._head, targets, temperature)

    def _fuse_layers(self) -> None:
        self._fused_for = self.policy.active, self.policy.adapters
        self._layers: list[_FusedLayer] = []  # First, so that each old matrix is freed as soon as it is copied.
        self._layers = [_FusedLayer(module, self._heads, self.policy.active) for module in self._body.layers]

    @torch.no_grad()
    def _copy_adapter(self) -> None:
        if copies := [pair for layer in self._layers for one in layer.linears for pair in one.copies]:
            places, weights = zip(*copies, strict=True)
            torch._foreach_copy_(places, weights)

    def _layout(self, pack: Pack) -> _PackLayout:
        in_fp32 = self._head.new_empty(0, dtype=torch.float32)
        cos, sin = self._body.rotary_emb(in_fp32, self.to_device(pack.positions[None]))
        half = self._heads.size // 2
        cos_sin = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
        return _PackLayout(cos_sin, attention_tiles.tiles_of(pack, self._heads, self._tilings, self.to_device))


class _SavedActivations(NamedTuple):
    """For the backward pass, in the order in which they are made."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    qk: Tensor
    attended: Tensor
    lse: Tensor
    middle: Tensor
    middle_normed: Tensor
    gate_up: Tensor
    gated: Tensor


class _FusedLayer:
    """One decoder layer. Each result is written where the next matrix product reads it."""

    def __init__(self, module: Any, heads: Heads, adapter: str) -> None:
        self._attention = attention = module.self_attn
        self._heads = heads
        self._input_norm = module.input_layernorm
        self._post_attention_norm = module.post_attention_layernorm
        self._qkv = FusedLinear([attention.q_proj, attention.k_proj, attention.v_proj], adapter)
        self._out = FusedLinear([attention.o_proj], adapter)
        self._gate_up = FusedLinear([module.mlp.gate_proj, module.mlp.up_proj], adapter)
        self.down = FusedLinear([module.mlp.down_proj], adapter)
        self.linears = (self._qkv, self._out, self._gate_up, self.down)

    def begin(self, hidden: Tensor, update: Tensor | None, layout: _PackLayout) -> _SavedActivations:
        """All but the last product, `down`. The layer's input is `hidden + update`."""
        count = len(hidden)
        normed = self._qkv.new_input(count)
        hidden = add_rms_norm(hidden, update, self._input_norm, normed)
        qkv = self._qkv.forward(normed)
        qk = rope(qkv, self._attention, self._heads, layout.cos_sin)
        attended = self._out.new_input(count)
        lse = attend(qk, qkv, self._heads, self._attention.scaling, layout.tiles, attended)
        middle_normed = self._gate_up.new_input(count)
        middle = add_rms_norm(hidden, self._out.forward(attended), self._post_attention_norm, middle_normed)
        gate_up = self._gate_up.forward(middle_normed)
        gated = self.down.new_input(count)
        swiglu(gate_up, gated)
        return _SavedActivations(hidden, normed, qkv, qk, attended, lse, middle, middle_normed, gate_up, gated)

    def recompute(self, hidden: Tensor, layout: _PackLayout) -> _SavedActivations:
        saved = self.begin(hidden, None, layout)
        self.down.shrink(saved.gated)
        return saved

    def backward(self, gradient: Tensor, saved: _SavedActivations, layout: _PackLayout, first: bool) -> None:
        """Turns the output's `gradient` into the input's, in place. Nothing needs that of the `first` layer."""
        d_gate_up = self._gate_up.new_gradient(len(gradient))
        swiglu_backward(self.down.backward(gradient, saved.gated), saved.gate_up, d_gate_up)
        d_normed = self._gate_up.backward(d_gate_up, saved.middle_normed)
        rms_norm_backward(d_normed, saved.middle, self._post_attention_norm, gradient)
        del d_gate_up

        do = self._out.backward(gradient, saved.attended)
        dqkv = self._qkv.new_gradient(len(gradient))
        scale = self._attention.scaling
        attend_backward(do, saved.qk, saved.qkv, saved.attended, saved.lse, self._heads, scale, layout.tiles, out=dqkv)
        rope_backward(dqkv, saved.qkv, self._attention, self._heads, layout.cos_sin)
        if first:
            self._qkv.add_gradients(dqkv, saved.normed)
        else:
            rms_norm_backward(self._qkv.backward(dqkv, saved.normed), saved.hidden, self._input_norm, gradient)


class _Stack(torch.autograd.Function):
    """All the layers. Their backward pass adds to the adapter's gradients by itself."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layers: list[_FusedLayer], layout: _PackLayout, recompute: bool) -> Tensor:
        ctx.layers = layers
        ctx.layout = layout
        ctx.activations = []
        hidden = hidden.detach()
        update = None
        for layer in layers:
            saved = layer.begin(hidden, update, layout)
            if ctx.needs_input_grad[0]:
                ctx.activations.append(saved.hidden if recompute else saved)
            # The layer's output is the sum of these two. The next layer's first kernel adds them.
            update = layer.down.forward(saved.gated)
            hidden = saved.middle
            del saved
        return hidden if update is None else hidden + update

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[None, ...]:
        count, width = d_output.shape
        gradient = rows_like(d_output, count, width + max(one.rank for layer in ctx.layers for one in layer.linears))
        gradient[:, :width] = d_output
        for layer in reversed(ctx.layers):
            saved = ctx.activations.pop()
            if not isinstance(saved, _SavedActivations):
                saved = layer.recompute(saved, ctx.layout)
            layer.backward(gradient, saved, ctx.layout, first=not ctx.activations)
        return None, None, None, None
