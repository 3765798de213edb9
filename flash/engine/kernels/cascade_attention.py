"""Attention for one decoded token of each sequence, over a paged cache in which sequences share their prompts' pages.

One kernel reads what each sequence has to itself. A second goes on from its results, for several sequences at a time,
through the pages that they share. So a group's prompt is read once, and not once for each of its answers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flash.engine.kernels.tree_attention import LOG2_E

# About the number of a GPU's cores. Fewer sequences go together where that is needed to keep them all busy.
PROGRAMS = 128
# The most queries that read shared pages together.
ROWS = 32


class Sharing(NamedTuple):
    shared: Tensor
    """For each sequence, how many of its first tokens it shares."""
    bunches: Tensor
    """Rows of sequences that share the same tokens, filled up with -1."""


def find_sharing(pages: Tensor, lengths: Tensor, queries: Tensor, keys: Tensor) -> Sharing:
    """Each sequence goes with those that hold its last shared page too. All shapes are fixed, for CUDA graphs."""
    (count, width), (page_count, page, heads, _) = pages.shape, keys.shape
    together = max(1, min(count * heads // PROGRAMS, ROWS // (queries.shape[1] // heads)))
    depths = torch.arange(1, width + 1, device=pages.device)
    full = depths * page <= lengths[:, None]
    held = pages.where(full, depths % page_count)  # The others add nothing, but would queue up if at one place.
    users = pages.new_zeros(page_count).index_add_(0, held.flatten(), full.flatten().int())
    depth, last = ((users[held] > 1) * full * depths).max(1)
    names, order = held.gather(1, last[:, None])[:, 0].where(depth > 0, -1).sort()
    seats = (torch.arange(count, device=pages.device) - torch.searchsorted(names, names)) % together
    bunches = order.new_full((count, together), -1)
    bunches[(seats == 0).cumsum(0) - 1, seats] = order
    return Sharing(depth * page, bunches)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pages: Tensor,
    lengths: Tensor,
    sharing: Sharing,
    scale: float,
    out: Tensor,
) -> None:
    """`keys` and `values` are laid out alike, by page, token and head. A sequence of length 0 is padding."""
    (count, query_heads, size), (_, page, heads, _) = queries.shape, keys.shape
    group, together = query_heads // heads, sharing.bunches.shape[1]
    # A long sequence is cut into pieces, the more the fewer sequences there are.
    shortest = 512 if count * heads >= 4 * PROGRAMS else 256
    pieces = min(max(2, 32 * PROGRAMS // (count * heads)), 16, triton.cdiv(pages.shape[1] * page, shortest))
    results = queries.new_empty(pieces, count, query_heads, size, dtype=torch.float32)
    logs = results.new_empty(pieces, count, query_heads)
    common = (queries, keys, values, pages, lengths, sharing.shared, results, logs, scale, count, pieces, shortest)
    shape = (queries.stride(0), pages.stride(0), *keys.stride()[:3], page, heads, group, size)
    tall = triton.next_power_of_2(group)
    _own[heads, count, pieces](*common, *shape, max(16, tall), wide=32, num_warps=2, num_stages=3)
    # Five stages keep two tiles in flight, for which only the A100, H100 and B200 kinds have room.
    roomy = out.is_cuda and torch.cuda.get_device_capability() in ((8, 0), (9, 0), (10, 0))
    _shared[heads, count](
        *common, sharing.bunches, together, out, out.stride(0), *shape, max(ROWS, tall),
        wide=128, num_warps=4, num_stages=5 if roomy else 3,
    )  # fmt: skip


@triton.jit
def _piece_length(tokens, pieces, shortest):
    return tl.maximum(shortest, tl.cdiv(tokens, pieces * 32) * 32)


@triton.jit
def _read(
    q, keys, values, pages, start, stop, scale, highest, total, result,
    page_stride: tl.constexpr, token_stride: tl.constexpr, page: tl.constexpr, size: tl.constexpr, wide: tl.constexpr,
):  # fmt: skip
    """Carry a softmax's running maximum, sum and result over the tokens from `start` to `stop`."""
    for first in range(start, stop, wide):
        tokens = first + tl.arange(0, wide)
        inside = tokens < stop
        places = tl.load(pages + tokens // page, inside, 0).to(tl.int64) * page_stride + tokens % page * token_stride
        places = places[:, None] + tl.arange(0, size)[None, :]
        k, v = tl.load(keys + places, inside[:, None], 0), tl.load(values + places, inside[:, None], 0)
        scores = tl.where(inside[None, :], tl.dot(q, tl.trans(k)) * (scale * LOG2_E), float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        highest, total = higher, total * shrink + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * shrink[:, None])
    return highest, total, result


@triton.jit(do_not_specialize=["count", "pieces", "shortest"])
def _own(
    queries, keys, values, pages, lengths, shared, results, logs, scale, count, pieces, shortest,
    query_stride: tl.constexpr, pages_stride, page_stride: tl.constexpr, token_stride: tl.constexpr,
    head_stride: tl.constexpr, page: tl.constexpr, heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr,
    tall: tl.constexpr, wide: tl.constexpr,
):  # fmt: skip
    head, sequence, piece = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, stop = tl.load(shared + sequence).to(tl.int32), tl.load(lengths + sequence)
    step = _piece_length(stop - start, pieces, shortest)
    start += piece * step
    own, columns = head * group + tl.arange(0, tall), tl.arange(0, size)[None, :]
    real, slots = tl.arange(0, tall) < group, (piece * count + sequence) * heads * group + own
    if start < stop:
        q = tl.load(queries + sequence * query_stride + own[:, None] * size + columns, real[:, None], 0)
        highest, total, result = _read(
            q, keys + head * head_stride, values + head * head_stride, pages + sequence * pages_stride,
            start, tl.minimum(stop, start + step), scale,
            tl.full([tall], -1e30, tl.float32), tl.zeros([tall], tl.float32), tl.zeros([tall, size], tl.float32),
            page_stride, token_stride, page, size, wide,
        )  # fmt: skip
        tl.store(results + slots[:, None] * size + columns, result / total[:, None], real[:, None])
        tl.store(logs + slots, highest + tl.log2(total), real)


@triton.jit(do_not_specialize=["count", "pieces", "shortest", "together"])
def _shared(
    queries, keys, values, pages, lengths, shared, results, logs, scale, count, pieces, shortest,
    bunches, together, out, out_stride,
    query_stride: tl.constexpr, pages_stride, page_stride: tl.constexpr, token_stride: tl.constexpr,
    head_stride: tl.constexpr, page: tl.constexpr, heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr,
    tall: tl.constexpr, wide: tl.constexpr,
):  # fmt: skip
    head, bunch = tl.program_id(0), bunches + tl.program_id(1) * together
    leader = tl.load(bunch)
    if leader >= 0:
        rows, columns = tl.arange(0, tall), tl.arange(0, size)[None, :]
        sequences, own = tl.load(bunch + rows // group, rows < together * group, -1), head * group + rows % group
        real = sequences >= 0
        q = tl.load(queries + (sequences * query_stride + own * size)[:, None] + columns, real[:, None], 0)
        highest, total = tl.full([tall], -1e30, tl.float32), tl.zeros([tall], tl.float32)
        result = tl.zeros([tall, size], tl.float32)
        prefix = tl.load(shared + leader).to(tl.int32)
        rest = tl.load(lengths + sequences, real, prefix) - prefix
        used = tl.cdiv(rest, _piece_length(rest, pieces, shortest))
        for piece in range(tl.max(used)):
            slots = (piece * count + sequences) * heads * group + own
            log = tl.load(logs + slots, piece < used, float("-inf"))
            part = tl.load(results + slots[:, None] * size + columns, piece < used[:, None], 0)
            higher = tl.maximum(highest, log)
            weight, shrink = tl.exp2(log - higher), tl.exp2(highest - higher)
            highest, total, result = higher, total * shrink + weight, result * shrink[:, None] + part * weight[:, None]
        highest, total, result = _read(
            q, keys + head * head_stride, values + head * head_stride, pages + leader * pages_stride,
            0, prefix, scale, highest, total, result,
            page_stride, token_stride, page, size, wide,
        )  # fmt: skip
        places = out + (sequences * out_stride + own * size)[:, None] + columns
        tl.store(places, result / tl.maximum(total, 1e-30)[:, None], real[:, None])
