"""RoPE, fused with the RMSNorm of each query and key head (QK-norm) where the model has one."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flash.engine.kernels.attention_tiles import Heads


def rope(qkv: Tensor, attention: Any, heads: Heads, cos_sin: Tensor) -> Tensor:
    """The queries and keys, normed if `attention` does that, and turned by each token's cosines and sines."""
    out = qkv.new_empty(len(qkv), (heads.queries + heads.keys) * heads.size)
    _launch(qkv, out, attention, heads, cos_sin, backward=False)
    return out


def rope_backward(dqk: Tensor, qkv: Tensor, attention: Any, heads: Heads, cos_sin: Tensor) -> None:
    """In place."""
    _launch(qkv, dqk, attention, heads, cos_sin, backward=True)


def _launch(qkv: Tensor, out: Tensor, attention: Any, heads: Heads, cos_sin: Tensor, backward: bool) -> None:
    norms = {"q_weight": None, "k_weight": None, "eps": 0.0}
    if hasattr(attention, "q_norm"):
        q_norm = attention.q_norm
        norms = {"q_weight": q_norm.weight, "k_weight": attention.k_norm.weight, "eps": q_norm.variance_epsilon}
    shape = {"H_Q": heads.queries, "H_KV": heads.keys, "HEAD_DIM": heads.size}
    blocks = {"BLOCK_Q": triton.next_power_of_2(heads.queries), "BLOCK_K": triton.next_power_of_2(heads.keys)}
    _rope[len(qkv),](qkv, out, out.stride(0), cos_sin, **norms, **shape, **blocks, BACKWARD=backward, num_warps=4)


@triton.jit
def _rope(
    qkv, out, out_stride, cos_sin, q_weight, k_weight, eps,
    H_Q: tl.constexpr, H_KV: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    qkv += row * (H_Q + 2 * H_KV) * HEAD_DIM
    out += row * out_stride
    cos_sin += row * HEAD_DIM
    _rotate_heads(qkv, out, cos_sin, q_weight, eps, H_Q, HEAD_DIM, BLOCK_Q, BACKWARD)
    _rotate_heads(qkv + H_Q * HEAD_DIM, out + H_Q * HEAD_DIM, cos_sin, k_weight, eps, H_KV, HEAD_DIM, BLOCK_K, BACKWARD)


@triton.jit
def _rotate_heads(
    x, out, cos_sin, weight, eps, H: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_H: tl.constexpr, BACKWARD: tl.constexpr
):
    HALF: tl.constexpr = HEAD_DIM // 2
    heads = tl.arange(0, BLOCK_H)[:, None]
    cols = tl.arange(0, HALF)[None, :]
    offs = heads * HEAD_DIM + cols
    mask = heads < H
    cos = tl.load(cos_sin + cols)
    sin = tl.load(cos_sin + HALF + cols)
    x1 = tl.load(x + offs, mask, 0).to(tl.float32)
    x2 = tl.load(x + offs + HALF, mask, 0).to(tl.float32)
    if weight is not None:
        rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / HEAD_DIM + eps)
        x1 *= rstd
        x2 *= rstd
        w1 = tl.load(weight + cols)
        w2 = tl.load(weight + HALF + cols)
    if BACKWARD:
        dy1 = tl.load(out + offs, mask, 0).to(tl.float32)
        dy2 = tl.load(out + offs + HALF, mask, 0).to(tl.float32)
        out1 = dy1 * cos + dy2 * sin
        out2 = dy2 * cos - dy1 * sin
        if weight is not None:
            out1 *= w1
            out2 *= w2
            along = tl.sum(out1 * x1 + out2 * x2, 1, keep_dims=True) / HEAD_DIM
            out1 = rstd * (out1 - x1 * along)
            out2 = rstd * (out2 - x2 * along)
    else:
        if weight is not None:
            x1 *= w1
            x2 *= w2
        out1 = x1 * cos - x2 * sin
        out2 = x2 * cos + x1 * sin
    tl.store(out + offs, out1, mask)
    tl.store(out + offs + HALF, out2, mask)
