"""Gated DeltaNet over a tree pack on a GPU, through TRL's kernels."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl.kernels import tree_gated_delta_rule as kernels

from flash.engine.kernels.autotuning import skip_autotuning
from flash.engine.packing import Forks

CHUNK = 64


def causal_conv1d(inputs: Tensor, weight: Tensor, forks: Forks) -> Tensor:
    """The short convolution and its SiLU, along each token's own path."""
    if forks.kernel_layout is None:
        forks.kernel_layout = _layout(forks, weight.shape[1])
    sources = forks.kernel_layout["sources"]
    bounds = forks.kernel_layout["tree_cu_seqlens_q"]
    return kernels.TreeConv1d.apply(inputs.transpose(1, 2), weight, None, sources, bounds, True, 1).transpose(1, 2)


def gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, forks: Forks) -> Tensor:
    """The recurrence, whose state is handed on at each fork."""
    scale = query.shape[-1] ** -0.5
    return kernels.TreeGatedDeltaRule.apply(query, key, value, decay, beta, forks.kernel_layout, scale, True)


def _layout(forks: Forks, width: int) -> dict[str, Any]:
    depths: list[int] = []
    for parent in forks.parents.tolist():
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
    sources = [np.arange(len(forks.previous))]
    previous = np.append(forks.previous, -1)
    while len(sources) < width:
        sources.append(previous[sources[-1]])
    tree = {
        "tree_cu_seqlens_q": forks.to_device(forks.bounds, np.int32),
        "tree_segment_parents": forks.to_device(forks.parents),
        "tree_segment_depths": forks.to_device(depths),
        "tree_level_sizes": np.bincount(depths).tolist(),
        "tree_n_chunks": int(np.ceil(np.diff(forks.bounds) / CHUNK).sum()),
    }
    return kernels.tree_plan(tree) | {"sources": forks.to_device(np.stack(sources, axis=1), np.int32)}


def gradients_within_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    do: Tensor,
    h: Tensor,
    dh: Tensor,
    w: Tensor,
    g: Tensor,
    dv: Tensor,
    scale: float,
    cu_seqlens: Tensor,
    chunk_indices: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """TRL's `chunk_bwd_dqkwg` as batched products, under its names.

    `h` is the state at each chunk's start, `dh` the gradient of that at its end, and `g` the log2 of the decay so far.
    """
    node, number = chunk_indices.long().unbind(1)
    first = cu_seqlens[node] + CHUNK * number
    ends = cu_seqlens[node + 1]
    places = first[:, None] + torch.arange(CHUNK, device=q.device)
    # A short chunk is filled up by repeating its last token, whose values and gradients are then taken as zero.
    real = (places < ends[:, None])[:, None, :, None]
    places = places.minimum(ends[:, None] - 1)
    tokens = torch.arange(q.shape[1], device=q.device)
    chunk_of = torch.searchsorted(first, tokens, right=True) - 1
    heads = v.shape[2]
    key_heads = k.shape[2]

    def chunked(rows: Tensor) -> Tensor:
        return rows[0][places[:, None], torch.arange(heads, device=q.device)[:, None] * rows.shape[2] // heads]

    def by_token(chunks: Tensor) -> Tensor:
        return chunks[chunk_of, :, tokens - first[chunk_of]][None]

    q = chunked(q)
    k = chunked(k)
    g = chunked(g)[..., None]
    v = chunked(v) * real
    do = chunked(do) * real
    h = h[0]
    dh = dh[0]
    last = g[:, :, -1:]
    scores = (_product(do, v.mT) * (g - g.mT).clamp(max=0).exp2()).tril().mul(scale).to(k.dtype)
    dq = _product(scores, k).addcmul_(_product(do, h.mT), g.exp2() * scale)
    dk = _product(v, dh.mT).mul_((last - g).exp2())
    dg_last = (dk * k).sum((2, 3)) + (h.float() * dh).sum((2, 3)) * last.exp2()[..., 0, 0]
    dk += _product(scores.mT, q)
    dg = by_token((dq * q).sum(-1) - (dk * k).sum(-1))
    dg[0].index_add_(0, places[:, -1], dg_last)
    dq, dk = (by_token(x.unflatten(1, (key_heads, -1)).sum(2).to(k.dtype)) for x in (dq, dk))
    return dq, dk, by_token(-(chunked(dv) @ h.mT)), dg


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In fp32: the decay's gradient is a small difference of two of these."""
    multiply = partial(torch.bmm, out_dtype=torch.float32) if left.dtype == torch.bfloat16 else torch.bmm
    return multiply(left.flatten(0, 1), right.flatten(0, 1)).unflatten(0, left.shape[:2])


skip_autotuning(kernels)
# These versions of Triton, the GPU lock's among them, compile that kernel wrongly for Hopper, so TRL refuses it.
if kernels.IS_NVIDIA_HOPPER and kernels.TRITON_ABOVE_3_4_0 and not kernels.TRITON_ABOVE_3_7_1:
    kernels.chunk_bwd_dqkwg = gradients_within_chunks
