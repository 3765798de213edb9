"""One decoder layer, forward and backward by hand, so that each result is written where the next product reads it."""

from typing import Any, NamedTuple

from torch import Tensor

from flash.engine.forward.fused.projection import Projection
from flash.engine.kernels import rowwise
from flash.engine.kernels.attention_tiles import Tiles
from flash.engine.kernels.tree_attention import attend, attend_backward


class PackLayout(NamedTuple):
    """What all layers need to know of a pack."""

    rotation: Tensor
    """For each token, its cosines and then its sines."""
    tiles: Tiles


class SavedActivations(NamedTuple):
    """For the backward pass, in the order in which they are made."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    qk: Tensor
    attended: Tensor
    logs: Tensor
    middle: Tensor
    middle_normed: Tensor
    gate_up: Tensor
    gated: Tensor


class Layer:
    def __init__(self, module: Any, heads: rowwise.Heads) -> None:
        attention = module.self_attn
        mlp = module.mlp
        self._attention = attention
        self._heads = heads
        self._first_norm = module.input_layernorm
        self._second_norm = module.post_attention_layernorm
        self._qkv = Projection([attention.q_proj, attention.k_proj, attention.v_proj])
        self._out = Projection([attention.o_proj])
        self._gate_up = Projection([mlp.gate_proj, mlp.up_proj])
        self._down = Projection([mlp.down_proj])
        self.projections = self._qkv, self._out, self._gate_up, self._down

    def begin(self, hidden: Tensor, update: Tensor | None, layout: PackLayout) -> SavedActivations:
        """All but the last product. The layer's input is `hidden + update`."""
        count = len(hidden)
        normed = self._qkv.new_input(count)
        hidden = rowwise.add_and_norm(hidden, update, self._first_norm, normed)
        qkv = self._qkv.forward(normed)
        qk = rowwise.rotate(qkv, self._attention, self._heads, layout.rotation)
        attended = self._out.new_input(count)
        logs = attend(qk, qkv, self._heads, self._attention.scaling, layout.tiles, attended)
        middle_normed = self._gate_up.new_input(count)
        middle = rowwise.add_and_norm(hidden, self._out.forward(attended), self._second_norm, middle_normed)
        gate_up = self._gate_up.forward(middle_normed)
        gated = self._down.new_input(count)
        rowwise.gate(gate_up, gated)
        return SavedActivations(hidden, normed, qkv, qk, attended, logs, middle, middle_normed, gate_up, gated)

    def update(self, kept: SavedActivations) -> Tensor:
        """The layer's output is `kept.middle` plus this. The next layer's first kernel adds them."""
        return self._down.forward(kept.gated)

    def recompute(self, hidden: Tensor, layout: PackLayout) -> SavedActivations:
        kept = self.begin(hidden, None, layout)
        self._down.narrow(kept.gated)
        return kept

    def backward(self, gradient: Tensor, kept: SavedActivations, layout: PackLayout, first: bool) -> None:
        """Turn the output's `gradient` into the input's, in place. Nothing needs that of the `first` layer."""
        count = len(gradient)
        heads = self._heads
        of_gate_up = self._gate_up.new_gradient(count)
        rowwise.gate_backward(self._down.backward(gradient, kept.gated), kept.gate_up, of_gate_up)
        of_normed = self._gate_up.backward(of_gate_up, kept.middle_normed)
        rowwise.norm_backward(of_normed, kept.middle, self._second_norm, gradient)
        del of_gate_up

        of_attended = self._out.backward(gradient, kept.attended)
        of_qkv = self._qkv.new_gradient(count)
        scale = self._attention.scaling
        attend_backward(of_attended, kept.qk, kept.qkv, kept.attended, kept.logs, heads, scale, layout.tiles, of_qkv)
        rowwise.rotate_backward(of_qkv, kept.qkv, self._attention, heads, layout.rotation)
        if first:
            self._qkv.add_gradients(of_qkv, kept.normed)
        else:
            rowwise.norm_backward(self._qkv.backward(of_qkv, kept.normed), kept.hidden, self._first_norm, gradient)
