"""Cascade attention for decoding, over a paged KV cache in which sequences share their prompts' pages.

One kernel reads each sequence's own suffix. A second goes on from its results, for several sequences at a time,
through the prefix that they share. So a group's prompt is read once, and not once for each of its answers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flash.engine.kernels.tree_attention import LOG2_E

# About the number of a GPU's SMs. Fewer sequences go together where that is needed to keep them all busy.
PROGRAMS = 128
# The most queries that read shared pages together.
ROWS = 32


class Sharing(NamedTuple):
    """The shared prefixes of a decoding step."""

    shared: Tensor
    """For each sequence, how many of its first tokens it shares."""
    groups: Tensor
    """Rows of sequences that share the same tokens, filled up with -1."""


def find_sharing(pages: Tensor, lengths: Tensor, queries: Tensor, keys: Tensor) -> Sharing:
    """Each sequence goes with those that hold its last shared page too. All shapes are fixed, for CUDA graphs."""
    count, width = pages.shape
    page_count, page_size, heads, _ = keys.shape
    together = max(1, min(count * heads // PROGRAMS, ROWS // (queries.shape[1] // heads)))
    depths = torch.arange(1, width + 1, device=pages.device)
    full = depths * page_size <= lengths[:, None]
    held = pages.where(full, depths % page_count)  # The others add nothing, but would queue up if at one place.
    users = pages.new_zeros(page_count).index_add_(0, held.flatten(), full.flatten().int())
    depth, last = ((users[held] > 1) * full * depths).max(1)
    last_pages, order = held.gather(1, last[:, None])[:, 0].where(depth > 0, -1).sort()
    slots = (torch.arange(count, device=pages.device) - torch.searchsorted(last_pages, last_pages)) % together
    groups = order.new_full((count, together), -1)
    groups[(slots == 0).cumsum(0) - 1, slots] = order
    return Sharing(depth * page_size, groups)


def attend(
    q: Tensor, keys: Tensor, values: Tensor, pages: Tensor, lengths: Tensor, sharing: Sharing, scale: float, out: Tensor
) -> None:
    """`keys` and `values` are laid out alike, by page, token and head. A sequence of length 0 is padding."""
    count, q_heads, head_dim = q.shape
    _, page_size, heads, _ = keys.shape
    # Split-KV: a long sequence is read in several splits, the more the fewer sequences there are.
    min_split = 512 if count * heads >= 4 * PROGRAMS else 256
    splits = min(max(2, 32 * PROGRAMS // (count * heads)), 16, triton.cdiv(pages.shape[1] * page_size, min_split))
    partials = q.new_empty(splits, count, q_heads, head_dim, dtype=torch.float32)
    common = dict(  # noqa: C408
        queries=q, keys=keys, values=values, pages=pages, lengths=lengths, shared=sharing.shared, partials=partials,
        lse=partials.new_empty(splits, count, q_heads), scale=scale, count=count, splits=splits, min_split=min_split,
        Q_STRIDE=q.stride(0), pages_stride=pages.stride(0), PAGE_STRIDE=keys.stride(0), TOKEN_STRIDE=keys.stride(1),
        HEAD_STRIDE=keys.stride(2), PAGE_SIZE=page_size, H_KV=heads, GROUP=q_heads // heads, HEAD_DIM=head_dim,
    )  # fmt: skip
    rows = triton.next_power_of_2(q_heads // heads)
    _attend_suffix[heads, count, splits](**common, BLOCK_M=max(16, rows), BLOCK_N=32, num_warps=2, num_stages=3)
    # Five stages keep two tiles in flight, for which only the A100, H100 and B200 kinds have room.
    roomy = out.is_cuda and torch.cuda.get_device_capability() in ((8, 0), (9, 0), (10, 0))
    _attend_prefix[heads, count](
        **common, groups=sharing.groups, together=sharing.groups.shape[1], out=out, out_stride=out.stride(0),
        BLOCK_M=max(ROWS, rows), BLOCK_N=128, num_warps=4, num_stages=5 if roomy else 3,
    )  # fmt: skip


@triton.jit
def _split_length(tokens, splits, min_split):
    return tl.maximum(min_split, tl.cdiv(tokens, splits * 32) * 32)


@triton.jit
def _online_softmax(
    q, keys, values, pages, start, stop, scale, m_i, l_i, acc,
    PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Carries a softmax's running maximum, sum and result over the tokens from `start` to `stop`."""
    for first in range(start, stop, BLOCK_N):
        tokens = first + tl.arange(0, BLOCK_N)
        mask = tokens < stop
        offs = tl.load(pages + tokens // PAGE_SIZE, mask, 0).to(tl.int64) * PAGE_STRIDE
        offs = (offs + tokens % PAGE_SIZE * TOKEN_STRIDE)[:, None] + tl.arange(0, HEAD_DIM)[None, :]
        k = tl.load(keys + offs, mask[:, None], 0)
        v = tl.load(values + offs, mask[:, None], 0)
        scores = tl.where(mask[None, :], tl.dot(q, tl.trans(k)) * (scale * LOG2_E), float("-inf"))
        m_ij = tl.maximum(m_i, tl.max(scores, 1))
        p = tl.exp2(scores - m_ij[:, None])
        alpha = tl.exp2(m_i - m_ij)
        m_i = m_ij
        l_i = l_i * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
    return m_i, l_i, acc


@triton.jit(do_not_specialize=["count", "splits", "min_split"])
def _attend_suffix(
    queries, keys, values, pages, lengths, shared, partials, lse, scale, count, splits, min_split,
    Q_STRIDE: tl.constexpr, pages_stride, PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, H_KV: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    sequence = tl.program_id(1)
    split = tl.program_id(2)
    start = tl.load(shared + sequence).to(tl.int32)
    stop = tl.load(lengths + sequence)
    step = _split_length(stop - start, splits, min_split)
    start += split * step
    q_heads = head * GROUP + tl.arange(0, BLOCK_M)
    cols = tl.arange(0, HEAD_DIM)[None, :]
    mask = tl.arange(0, BLOCK_M) < GROUP
    slots = (split * count + sequence) * H_KV * GROUP + q_heads
    if start < stop:
        q = tl.load(queries + sequence * Q_STRIDE + q_heads[:, None] * HEAD_DIM + cols, mask[:, None], 0)
        m_i, l_i, acc = _online_softmax(
            q, keys + head * HEAD_STRIDE, values + head * HEAD_STRIDE, pages + sequence * pages_stride,
            start, tl.minimum(stop, start + step), scale, tl.full([BLOCK_M], -1e30, tl.float32),
            tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, HEAD_DIM], tl.float32),
            PAGE_STRIDE, TOKEN_STRIDE, PAGE_SIZE, HEAD_DIM, BLOCK_N,
        )  # fmt: skip
        tl.store(partials + slots[:, None] * HEAD_DIM + cols, acc / l_i[:, None], mask[:, None])
        tl.store(lse + slots, m_i + tl.log2(l_i), mask)


@triton.jit(do_not_specialize=["count", "splits", "min_split", "together"])
def _attend_prefix(
    queries, keys, values, pages, lengths, shared, partials, lse, scale, count, splits, min_split,
    groups, together, out, out_stride,
    Q_STRIDE: tl.constexpr, pages_stride, PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, H_KV: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    members = groups + tl.program_id(1) * together
    leader = tl.load(members)
    if leader >= 0:
        rows = tl.arange(0, BLOCK_M)
        cols = tl.arange(0, HEAD_DIM)[None, :]
        sequences = tl.load(members + rows // GROUP, rows < together * GROUP, -1)
        q_heads = head * GROUP + rows % GROUP
        mask = sequences >= 0
        q = tl.load(queries + (sequences * Q_STRIDE + q_heads * HEAD_DIM)[:, None] + cols, mask[:, None], 0)
        m_i = tl.full([BLOCK_M], -1e30, tl.float32)
        l_i = tl.zeros([BLOCK_M], tl.float32)
        acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
        prefix = tl.load(shared + leader).to(tl.int32)
        suffix = tl.load(lengths + sequences, mask, prefix) - prefix
        used = tl.cdiv(suffix, _split_length(suffix, splits, min_split))
        for split in range(tl.max(used)):
            slots = (split * count + sequences) * H_KV * GROUP + q_heads
            lse_j = tl.load(lse + slots, split < used, float("-inf"))
            partial = tl.load(partials + slots[:, None] * HEAD_DIM + cols, split < used[:, None], 0)
            m_ij = tl.maximum(m_i, lse_j)
            beta = tl.exp2(lse_j - m_ij)
            alpha = tl.exp2(m_i - m_ij)
            m_i = m_ij
            l_i = l_i * alpha + beta
            acc = acc * alpha[:, None] + partial * beta[:, None]
        m_i, l_i, acc = _online_softmax(
            q, keys + head * HEAD_STRIDE, values + head * HEAD_STRIDE, pages + leader * pages_stride,
            0, prefix, scale, m_i, l_i, acc,
            PAGE_STRIDE, TOKEN_STRIDE, PAGE_SIZE, HEAD_DIM, BLOCK_N,
        )  # fmt: skip
        out_ptrs = out + (sequences * out_stride + q_heads * HEAD_DIM)[:, None] + cols
        tl.store(out_ptrs, acc / tl.maximum(l_i, 1e-30)[:, None], mask[:, None])
