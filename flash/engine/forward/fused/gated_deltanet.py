"""Gated DeltaNet, Qwen3.5's linear attention."""

from typing import Any, NamedTuple

from torch import Tensor

from flash.engine.forward.fused.block import Block
from flash.engine.forward.fused.layout import PackLayout
from flash.engine.forward.fused.quantized_linear import fuse_linear
from flash.engine.kernels.gated_deltanet import DeltaMixer, DeltaSaved
from flash.engine.kernels.gating import gate_heads, gate_heads_backward
from flash.engine.kernels.rms_norm import Norm


class _Saved(NamedTuple):
    x: Tensor
    projected: Tensor
    of_mixer: DeltaSaved
    mixed: Tensor
    gated: Tensor


class GatedDeltaNet(Block):
    """Its four input projections are one product."""

    def __init__(self, module: Any, adapter: str) -> None:
        self._in = fuse_linear([module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a], adapter)
        self._out = fuse_linear([module.out_proj], adapter)
        self.linears = (self._in, self._out)
        self._mixer = DeltaMixer(module)
        self._norm = Norm.of(module.norm)
        self._gate_columns = slice(module.conv_dim, module.conv_dim + module.value_dim)
        self._heads = module.num_v_heads

    def forward(self, x: Tensor, layout: PackLayout) -> tuple[Tensor, _Saved]:
        assert layout.chunks
        projected = self._in.forward(x)
        mixed, of_mixer = self._mixer.forward(projected, layout.chunks)
        gated = self._out.new_input(len(x))
        gate_heads(mixed, self._gates(projected), self._norm, gated)
        return self._out.forward(gated), _Saved(x, projected, of_mixer, mixed, gated)

    def backward(self, gradient: Tensor, saved: _Saved, layout: PackLayout) -> Tensor:
        assert layout.chunks
        x, projected, of_mixer, mixed, gated = saved
        do = self._out.backward(gradient, gated)
        d_projected = self._in.new_gradient(len(x))
        gate_heads_backward(do, mixed, self._gates(projected), self._norm, self._gates(d_projected))
        self._mixer.backward(do, projected, of_mixer, layout.chunks, d_projected)
        return self._in.backward(d_projected, x)

    def _gates(self, projected: Tensor) -> Tensor:
        return projected[:, self._gate_columns].unflatten(1, (self._heads, -1))
