"""Products of rows that are sorted by expert, each with its own expert's matrix. Nothing is summed by atomics.

`bounds` says where each expert's rows begin, and is read on the GPU alone. torch's `grouped_mm` does that only on
Hopper and later, and can neither gather its rows nor add an adapter's term, which cost a pass over memory each.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# The shortest side that a tile's product can have.
_LEAST = 16


class GroupedTiling(NamedTuple):
    """Launch settings. A tile has `BLOCK_M` rows and `BLOCK_N` columns, and sums `BLOCK_K` terms at a time."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


HOPPER = GroupedTiling(128, 256, 64, 8, 4)
# These fit the 99 KiB of shared memory that the smallest supported GPUs have.
OTHERS = GroupedTiling(128, 128, 32, 4, 4)
NARROW = GroupedTiling(64, 128, 64, 4, 4)
GRADIENTS = GroupedTiling(64, 128, 0, 4, 3)


class LowRank(NamedTuple):
    """A term to add to a product: `shrunk`, which `shrink` made, times its expert's `factors`."""

    shrunk: Tensor
    factors: Tensor
    """[expert, rank, columns], with contiguous rows."""


def product(x: Tensor, rows: Tensor | None, matrices: Tensor, bounds: Tensor, term: LowRank | None = None) -> Tensor:
    """`x[rows]`, or all of `x`, times `matrices`, which are [expert, inputs, outputs]."""
    on_hopper = _is_hopper(x.device)
    if on_hopper and term is None:
        gathered = x if rows is None else sum_rows(x, rows[:, None])
        return torch.nn.functional.grouped_mm(gathered, matrices, offs=bounds[1:])
    return launch_product(x, rows, matrices, bounds, term, matrices.shape[2], 1.0, HOPPER if on_hopper else OTHERS)


def shrink(x: Tensor, rows: Tensor | None, factors: Tensor, bounds: Tensor, scale: float) -> Tensor:
    """`scale` times the product with the transpose of `factors`, with zeros after it up to a tile's width."""
    width = max(_LEAST, triton.next_power_of_2(factors.shape[1]))
    return launch_product(x, rows, factors.mT, bounds, None, width, scale, NARROW._replace(BLOCK_N=width))


def launch_product(
    x: Tensor, rows: Tensor | None, matrices: Tensor, bounds: Tensor, term: LowRank | None,
    width: int, scale: float, tiling: GroupedTiling,
) -> Tensor:  # fmt: skip
    """The kernel behind `product` and `shrink`. The result is `width` wide."""
    experts, inputs, outputs = matrices.shape
    out = x.new_empty(len(x if rows is None else rows), width)
    shrunk, factors = term or (None, None)
    sizes = {"EXPERTS": experts, "BLOCK_E": triton.next_power_of_2(experts), "K": inputs, "N": outputs, "WIDTH": width}
    sizes |= {"RANK": term.factors.shape[1] if term else 0, "BLOCK_R": term.shrunk.shape[1] if term else 0}
    _product[(len(out) // tiling.BLOCK_M + experts) * triton.cdiv(width, tiling.BLOCK_N),](
        x, rows, matrices, bounds, shrunk, factors, out, scale, x.stride(0), *matrices.stride(),
        *(term.factors.stride()[:2] if term else (0, 0)), **sizes, **tiling._asdict(),
    )  # fmt: skip
    return out


def add_gradient(shrunk: Tensor, weights: Tensor, x: Tensor, rows: Tensor | None, bounds: Tensor, out: Tensor) -> None:
    """Adds to `out`, which is [expert, rank, columns], each expert's rows of `(weights * shrunk)' x[rows]`."""
    experts, rank, width = out.shape
    settings = {name: value for name, value in GRADIENTS._asdict().items() if name != "BLOCK_K"}
    _add_gradient[triton.cdiv(width, GRADIENTS.BLOCK_N), experts](
        (shrunk * weights[:, None].to(shrunk.dtype)), x, rows, bounds, out, x.stride(0), *out.stride(),
        N=width, RANK=rank, BLOCK_R=shrunk.shape[1], **settings,
    )  # fmt: skip


def sum_rows(x: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each line of `rows`, the sum of those rows of `x`, each times its weight."""
    count, terms = rows.shape
    width = x.shape[1]
    out = x.new_empty(count, width)
    block = min(2048, triton.next_power_of_2(width))
    _sum_rows[count, triton.cdiv(width, block)](x, rows, weights, out, x.stride(0), terms, width, block)
    return out


def row_dots(left: Tensor, right: Tensor) -> Tensor:
    """The dot product of each row with the other's, in fp32."""
    count, width = right.shape
    out = right.new_empty(count, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    warps = min(16, max(1, block // 512))
    _row_dots[count,](left, right, out, left.stride(0), right.stride(0), width, block, num_warps=warps)
    return out


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@triton.jit
def _product(
    x, rows, matrices, bounds, shrunk, factors, out, scale, x_stride, expert_stride, k_stride, n_stride,
    factor_stride, rank_stride, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    WIDTH: tl.constexpr, RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // across
    # An expert's tiles begin at `start // BLOCK_M + expert`. That leaves each enough, and takes no running sum.
    each = tl.arange(0, BLOCK_E)
    ends = tl.load(bounds + 1 + each, each < EXPERTS, 2**30)
    expert = tl.sum((ends // BLOCK_M + each < tile).to(tl.int32))
    start = tl.load(bounds + expert)
    end = tl.load(bounds + expert + 1)
    first = start + (tile - start // BLOCK_M - expert) * BLOCK_M
    if first >= end:
        return
    own = first + tl.arange(0, BLOCK_M)
    read = tl.minimum(own, end - 1).to(tl.int64)  # Rows past the end repeat the last, so the loop needs no mask.
    source = read
    if rows is not None:
        source = tl.load(rows + read)
    cols = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)
    terms = tl.arange(0, BLOCK_K)
    left = x + source[:, None] * x_stride + terms[None, :]
    right = matrices + expert.to(tl.int64) * expert_stride + terms[:, None] * k_stride + cols[None, :] * n_stride
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, K, BLOCK_K):
        if K % BLOCK_K != 0:
            a = tl.load(left, terms[None, :] < K - done, 0)
            b = tl.load(right, (terms[:, None] < K - done) & (cols[None, :] < N), 0)
        else:
            a = tl.load(left)
            b = tl.load(right) if N % BLOCK_N == 0 else tl.load(right, cols[None, :] < N, 0)
        acc = tl.dot(a, b, acc)
        left += BLOCK_K
        right += BLOCK_K * k_stride
    if shrunk is not None:
        ranks = tl.arange(0, BLOCK_R)
        low = tl.load(shrunk + read[:, None] * BLOCK_R + ranks[None, :])
        wide = factors + expert * factor_stride + ranks[:, None] * rank_stride + cols[None, :]
        acc = tl.dot(low, tl.load(wide, (ranks[:, None] < RANK) & (cols[None, :] < N), 0), acc)
    inside = (own[:, None] < end) & (cols[None, :] < WIDTH)
    tl.store(out + own.to(tl.int64)[:, None] * WIDTH + cols[None, :], acc * scale, inside)


@triton.jit
def _add_gradient(
    shrunk, x, rows, bounds, out, x_stride, expert_stride, rank_stride, n_stride, N: tl.constexpr, RANK: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(1)
    end = tl.load(bounds + expert + 1)
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    ranks = tl.arange(0, BLOCK_R)
    acc = tl.zeros([BLOCK_N, BLOCK_R], tl.float32)
    for first in range(tl.load(bounds + expert), end, BLOCK_M):
        own = (first + tl.arange(0, BLOCK_M)).to(tl.int64)
        source = own
        if rows is not None:
            source = tl.load(rows + own, own < end, 0)
        wide = tl.load(x + source[:, None] * x_stride + cols[None, :], (own[:, None] < end) & (cols[None, :] < N), 0)
        low = tl.load(shrunk + own[:, None] * BLOCK_R + ranks[None, :], own[:, None] < end, 0)
        acc = tl.dot(tl.trans(wide), low, acc)
    places = out + expert * expert_stride + cols[:, None] * n_stride + ranks[None, :] * rank_stride
    inside = (cols[:, None] < N) & (ranks[None, :] < RANK)
    tl.store(places, tl.load(places, inside) + acc, inside)


@triton.jit
def _sum_rows(x, rows, weights, out, x_stride, TERMS: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr):
    line = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        row = tl.load(x + tl.load(rows + line * TERMS + term) * x_stride + cols, cols < N, 0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + line * TERMS + term)
        acc += row
    tl.store(out + line * N + cols, acc, cols < N)


@triton.jit
def _row_dots(left, right, out, left_stride, right_stride, N: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    a = tl.load(left + row * left_stride + cols, cols < N, 0).to(tl.float32)
    b = tl.load(right + row * right_stride + cols, cols < N, 0).to(tl.float32)
    tl.store(out + row, tl.sum(a * b))
