"""Gated DeltaNet between its input projections and its norm: the convolution, the gates and the delta rule.

Its input has each token's queries, keys and values, and at its end `b` and `a`, which set each head's gates.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flash.engine.kernels.delta_chunks import Chunks
from flash.engine.kernels.delta_rule import CHUNK, DeltaInputs, Pairs, chunk_span, delta_rule, delta_rule_backward
from flash.engine.kernels.tree_attention import LOG2_E
from flash.engine.kernels.tree_conv import convolve, convolve_backward


class DeltaSaved(NamedTuple):
    """For the backward pass."""

    inputs: DeltaInputs
    pairs: Pairs


class DeltaMixer:
    """With the frozen weights of one of transformers' layers."""

    def __init__(self, layer: Any) -> None:
        self._taps = layer.conv1d.weight[:, 0].T.flip(0).contiguous()
        self._rates = layer.A_log.float().exp()
        self._bias = layer.dt_bias.float()
        keys = layer.key_dim
        # The columns, the head dimension, and the length that each head is scaled to.
        self._parts = (
            (slice(0, keys), layer.head_k_dim, layer.head_k_dim**-0.5),
            (slice(keys, 2 * keys), layer.head_k_dim, 1.0),
            (slice(2 * keys, layer.conv_dim), layer.head_v_dim, None),
        )

    def forward(self, x: Tensor, chunks: Chunks) -> tuple[Tensor, DeltaSaved]:
        """The output is by token and head."""
        q, k, v = (convolve(x[:, at], self._taps[:, at], chunks.taps, *head) for at, *head in self._parts)
        inputs = DeltaInputs(q, k, v, self._rates.new_empty(v.shape[:2]), self._rates.new_empty(v.shape[:2]))
        self._gates(x, chunks, inputs, None)
        out, pairs = delta_rule(inputs, chunks)
        return out, DeltaSaved(inputs, pairs)

    def backward(self, do: Tensor, x: Tensor, saved: DeltaSaved, chunks: Chunks, out: Tensor) -> None:
        """Writes to the columns of `out` that `forward` read of `x`."""
        gradients = delta_rule_backward(do, *saved, chunks)
        for gradient, (at, _, length) in zip(gradients[:3], self._parts, strict=True):
            convolve_backward(gradient, x[:, at], self._taps[:, at], chunks.taps, length, out[:, at])
        self._gates(x, chunks, gradients, out)

    def _gates(self, x: Tensor, chunks: Chunks, gates: DeltaInputs, dx: Tensor | None) -> None:
        heads = len(self._rates)
        first = x.shape[1] - 2 * heads
        gradient = (None, 0) if dx is None else (dx[:, first:], dx.stride(0))
        _gates[len(chunks.chunks),](
            x[:, first:], x.stride(0), *gradient, self._rates, self._bias, gates.g, gates.beta,
            chunks.bounds, chunks.chunks, H=heads, BLOCK=triton.next_power_of_2(heads),
        )  # fmt: skip


class Mix(torch.autograd.Function):
    """A DeltaMixer for autograd. All of `x` must be columns that it reads."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mixer: DeltaMixer, chunks: Chunks) -> Tensor:
        out, saved = mixer.forward(x, chunks)
        ctx.save_for_backward(x, *saved.inputs, *saved.pairs)
        ctx.mixer = mixer
        ctx.chunks = chunks
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        x, *inputs, inverse, scores = ctx.saved_tensors
        dx = torch.empty_like(x)
        ctx.mixer.backward(do.contiguous(), x, DeltaSaved(DeltaInputs(*inputs), Pairs(inverse, scores)), ctx.chunks, dx)
        return dx, None, None


@triton.jit
def _gates(x, x_stride, dx, dx_stride, rates, bias, g, beta, bounds, chunks, H: tl.constexpr, BLOCK: tl.constexpr):
    """From `b` and `a` to `beta` and `g`. Given `dx`, from the gradients of those back to it."""
    start, size = chunk_span(bounds, chunks, tl.program_id(0))
    rows = start + tl.arange(0, CHUNK)[:, None]
    heads = tl.arange(0, BLOCK)[None, :]
    mask = (rows < start + size) & (heads < H)
    rate = tl.load(rates + heads, heads < H, 0)
    b = tl.load(x + rows * x_stride + heads, mask, 0).to(tl.float32)
    a = tl.load(x + rows * x_stride + H + heads, mask, 0).to(tl.float32) + tl.load(bias + heads, heads < H, 0)
    if dx is None:
        small = tl.exp(-tl.abs(a))
        # Added to one, a small number would lose its digits.
        softplus = tl.maximum(a, 0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        tl.store(g + rows * H + heads, tl.cumsum(-rate * softplus * LOG2_E, 0), mask)
        tl.store(beta + rows * H + heads, tl.sigmoid(b), mask)
    else:
        dg = tl.load(g + rows * H + heads, mask, 0)
        from_here_on = tl.sum(dg, 0, keep_dims=True) - tl.cumsum(dg, 0) + dg
        # (1 - beta) / beta, kept finite where the gradient that it multiplies is zero.
        odds = tl.exp(tl.minimum(-b, 60))
        tl.store(dx + rows * dx_stride + heads, tl.load(beta + rows * H + heads, mask, 0) * odds, mask)
        tl.store(dx + rows * dx_stride + H + heads, -rate * tl.sigmoid(a) * from_here_on, mask)
