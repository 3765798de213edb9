"""What lies between a layer's products and needs one token only. Each kernel is one pass over memory, in fp32.

Rows may be wider than what is read or written of them, since a Projection's inputs and gradients have more columns.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

GATE_COLUMNS = 2048


def add_and_norm(hidden: Tensor, update: Tensor | None, norm: Any, out: Tensor) -> Tensor:
    """Returns `hidden + update`, which takes the place of `update`, and writes its RMS norm to `out`."""
    count, width = hidden.shape
    _add_and_norm[count,](hidden, update, norm.weight, out, out.stride(0), norm.variance_epsilon, **_whole_row(width))
    return hidden if update is None else update


def norm_backward(gradient: Tensor, hidden: Tensor, norm: Any, total: Tensor) -> None:
    """Add to `total` what reaches `hidden` of the `gradient` of its norm."""
    count, width = hidden.shape
    settings = _whole_row(width)
    _norm_backward[count,](gradient, hidden, norm.weight, total, total.stride(0), norm.variance_epsilon, **settings)


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"width": width, "block": block, "num_warps": min(16, max(1, block // 512))}


@triton.jit
def _add_and_norm(hidden, update, weight, out, out_stride, epsilon, width: tl.constexpr, block: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    inside = columns < width
    x = tl.load(hidden + row * width + columns, inside, 0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + row * width + columns, inside, 0)).to(x.dtype)
        tl.store(update + row * width + columns, x, inside)
    x = x.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / width + epsilon) * tl.load(weight + columns, inside, 0)
    tl.store(out + row * out_stride + columns, normed, inside)


@triton.jit
def _norm_backward(gradient, hidden, weight, total, total_stride, epsilon, width: tl.constexpr, block: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    inside = columns < width
    x = tl.load(hidden + row * width + columns, inside, 0).to(tl.float32)
    g = tl.load(gradient + row * width + columns, inside, 0).to(tl.float32) * tl.load(weight + columns, inside, 0)
    places = total + row * total_stride + columns
    before = tl.load(places, inside, 0)
    scale = tl.rsqrt(tl.sum(x * x) / width + epsilon)
    tl.store(places, before + scale * (g - x * (scale * scale * tl.sum(g * x) / width)), inside)


def gate(both: Tensor, out: Tensor) -> None:
    """SwiGLU: the SiLU of the first half of each row, times the second half."""
    count, width = len(both), both.shape[1] // 2
    _gate[count * triton.cdiv(width, GATE_COLUMNS),](both, out, out.stride(0), width, GATE_COLUMNS, num_warps=8)


def gate_backward(gradient: Tensor, both: Tensor, out: Tensor) -> None:
    count, width = gradient.shape
    programs = count * triton.cdiv(width, GATE_COLUMNS)
    _gate_backward[programs,](gradient, both, out, out.stride(0), width, GATE_COLUMNS, num_warps=8)


@triton.jit
def _halves(both, width: tl.constexpr, block: tl.constexpr):
    parts: tl.constexpr = (width + block - 1) // block
    row, columns = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * block + tl.arange(0, block)
    first = tl.load(both + row * 2 * width + columns, columns < width, 0).to(tl.float32)
    second = tl.load(both + row * 2 * width + width + columns, columns < width, 0).to(tl.float32)
    return row, columns, first, second


@triton.jit
def _gate(both, out, out_stride, width: tl.constexpr, block: tl.constexpr):
    row, columns, first, second = _halves(both, width, block)
    tl.store(out + row * out_stride + columns, first * tl.sigmoid(first) * second, columns < width)


@triton.jit
def _gate_backward(gradient, both, out, out_stride, width: tl.constexpr, block: tl.constexpr):
    row, columns, first, second = _halves(both, width, block)
    g = tl.load(gradient + row * width + columns, columns < width, 0).to(tl.float32)
    opened = tl.sigmoid(first)
    tl.store(out + row * out_stride + columns, g * second * opened * (1 + first * (1 - opened)), columns < width)
    tl.store(out + row * out_stride + width + columns, g * first * opened, columns < width)


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def rotate(qkv: Tensor, attention: Any, heads: Heads, rotation: Tensor) -> Tensor:
    """The queries and keys, normed if `attention` does that, and turned by each token's cosines and sines."""
    out = qkv.new_empty(len(qkv), (heads.queries + heads.keys) * heads.size)
    _run_rotation(qkv, out, attention, heads, rotation, backward=False)
    return out


def rotate_backward(gradient: Tensor, qkv: Tensor, attention: Any, heads: Heads, rotation: Tensor) -> None:
    """In place."""
    _run_rotation(qkv, gradient, attention, heads, rotation, backward=True)


def _run_rotation(qkv: Tensor, out: Tensor, attention: Any, heads: Heads, rotation: Tensor, backward: bool) -> None:
    norms: tuple[Any, ...] = (None, None, 0.0)
    if hasattr(attention, "q_norm"):
        norms = attention.q_norm.weight, attention.k_norm.weight, attention.q_norm.variance_epsilon
    blocks = triton.next_power_of_2(heads.queries), triton.next_power_of_2(heads.keys)
    _rotate[len(qkv),](qkv, out, out.stride(0), rotation, *norms, *heads, *blocks, backward, num_warps=4)


@triton.jit
def _rotate(
    qkv,
    out,
    out_stride,
    rotation,
    query_weight,
    key_weight,
    epsilon,
    queries: tl.constexpr,
    keys: tl.constexpr,
    size: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
    backward: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    qkv, out, rotation = qkv + row * (queries + 2 * keys) * size, out + row * out_stride, rotation + row * size
    _rotate_heads(qkv, out, rotation, query_weight, epsilon, queries, size, query_block, backward)
    qkv, out = qkv + queries * size, out + queries * size
    _rotate_heads(qkv, out, rotation, key_weight, epsilon, keys, size, key_block, backward)


@triton.jit
def _rotate_heads(
    source,
    out,
    rotation,
    weight,
    epsilon,
    count: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
    backward: tl.constexpr,
):
    half: tl.constexpr = size // 2
    heads, columns = tl.arange(0, block)[:, None], tl.arange(0, half)[None, :]
    low, inside = heads * size + columns, heads < count
    cos, sin = tl.load(rotation + columns), tl.load(rotation + half + columns)
    x, y = tl.load(source + low, inside, 0).to(tl.float32), tl.load(source + low + half, inside, 0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / size + epsilon)
        x, y = x * scale, y * scale
        x_weight, y_weight = tl.load(weight + columns), tl.load(weight + half + columns)
    if backward:
        u, v = tl.load(out + low, inside, 0).to(tl.float32), tl.load(out + low + half, inside, 0).to(tl.float32)
        u, v = u * cos + v * sin, v * cos - u * sin
        if weight is not None:
            u, v = u * x_weight, v * y_weight
            along = tl.sum(u * x + v * y, 1, keep_dims=True) / size
            u, v = scale * (u - x * along), scale * (v - y * along)
    else:
        if weight is not None:
            x, y = x * x_weight, y * y_weight
        u, v = x * cos - y * sin, y * cos + x * sin
    tl.store(out + low, u, inside)
    tl.store(out + low + half, v, inside)
