"""The gated delta rule over a tree pack, a chunk at a time (arXiv 2412.06464).

In a chunk, `g` is the log of the decay so far, `D[i, j] = exp(g[i] - g[j])`, and `S` is the state at its start:

    inverse = (I + beta * (k k') * D below the diagonal)^-1       scores = (q k') * D up to the diagonal
    u = inverse (beta * (v - exp(g) * k S'))                      what each token writes to the state
    o = exp(g) * q S' + scores u                                  S <- exp(g[-1]) * S + (u * D[-1])' k

Only the inverse comes from TRL's kernels. Its others pass more through memory, and one of them is compiled wrongly
for Hopper by Triton 3.4 to 3.7.0 (flash-linear-attention's issue 640). The kernels hold `g` to base 2.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from trl.kernels.tree_gated_delta_rule import chunk_gated_delta_rule_fwd_kkt_solve_kernel

from flash.engine.kernels import delta_chunks
from flash.engine.kernels.delta_chunks import Chunks

CHUNK = tl.constexpr(delta_chunks.CHUNK)


class Launch(NamedTuple):
    """A kernel's launch settings. A program takes at most `block` of a head's columns at a time."""

    block: int
    num_warps: int
    num_stages: int = 1
    wgmma: bool = False
    """Whether Hopper's own product may be used. The ptxas in Triton 3.6 miscompiles it in some such kernels."""


class Launches(NamedTuple):
    """For each kernel."""

    inverse: Launch
    scores: Launch
    scan: Launch
    scan_backward: Launch
    pairs_backward: Launch
    keys_backward: Launch


# These fit the 99 KiB of shared memory that the smallest supported GPUs have.
LAUNCHES = Launches(Launch(32, 1), Launch(128, 4), Launch(32, 4, 2), Launch(64, 4, 2), Launch(64, 4), Launch(32, 4))


class DeltaInputs(NamedTuple):
    """By token and head. Several heads of values share one of queries and keys."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


class Pairs(NamedTuple):
    """For each token and head, its row of its chunk's two matrices."""

    inverse: Tensor
    scores: Tensor


def delta_rule(x: DeltaInputs, chunks: Chunks) -> tuple[Tensor, Pairs]:
    """The output, and what the backward pass needs besides `x`."""
    shape = (*x.g.shape, delta_chunks.CHUNK)
    pairs = Pairs(x.k.new_zeros(shape), x.k.new_empty(shape))
    grid = len(chunks.chunks), x.g.shape[1]
    chunk_gated_delta_rule_fwd_kkt_solve_kernel.fn[grid](
        x.k, x.g, x.beta, pairs.inverse, chunks.bounds, chunks.chunks, len(x.k), H=x.k.shape[1], HV=x.g.shape[1],
        K=x.k.shape[2], BT=delta_chunks.CHUNK, BC=16, BK=LAUNCHES.inverse.block, num_warps=LAUNCHES.inverse.num_warps,
    )  # fmt: skip
    with _settings(LAUNCHES.scores, x, x.k) as settings:
        _scores[grid[0] * grid[1],](x.q, x.k, x.g, pairs.scores, chunks.bounds, chunks.chunks, **settings)
    out = torch.empty_like(x.v)
    _run_scan(x, pairs, chunks, out, None)
    return out, pairs


def delta_rule_backward(do: Tensor, x: DeltaInputs, pairs: Pairs, chunks: Chunks) -> DeltaInputs:
    """The gradients. That of `g` is to base e, and that of `beta` is multiplied by the square of `beta`."""
    # The states are made again: a pack of many short nodes has too many to keep for every layer.
    states = x.k.new_empty(len(chunks.chunks), *x.v.shape[1:], x.k.shape[2])
    u = torch.empty_like(x.v)
    _run_scan(x, pairs, chunks, u, states)

    d_states = torch.empty_like(states)
    dv = torch.empty_like(x.v)
    handed = _handed_states(x, chunks)
    with _settings(LAUNCHES.scan_backward, x, x.v) as settings:
        for nodes in reversed(chunks.levels):
            _scan_backward[len(nodes) * x.g.shape[1] * x.v.shape[2] // settings["BLOCK"],](
                x.q, x.k, do, x.g, x.beta, *pairs, dv, d_states, handed, nodes, chunks.bounds, chunks.chunk_bounds,
                chunks.parents, chunks.children, chunks.child_bounds, **settings,
            )  # fmt: skip
    del handed

    key_blocks = triton.cdiv(x.k.shape[2], LAUNCHES.keys_backward.block)
    dg = x.g.new_empty(1 + key_blocks, *x.g.shape)
    d_beta = torch.empty_like(x.beta)
    d_qk = torch.empty_like(pairs.scores)
    d_kk = torch.empty_like(pairs.scores)
    with _settings(LAUNCHES.pairs_backward, x, x.k) as settings:
        _pairs_backward[len(chunks.chunks) * x.g.shape[1],](
            x.q, x.k, x.g, u, do, dv, d_qk, d_kk, dg[key_blocks], d_beta, chunks.bounds, chunks.chunks, **settings
        )
    dq = torch.empty_like(x.q)
    dk = torch.empty_like(x.k)
    with _settings(LAUNCHES.keys_backward, x, x.k) as settings:
        _keys_backward[len(chunks.chunks) * x.k.shape[1] * key_blocks,](
            x.q, x.k, x.g, u, do, dv, d_qk, d_kk, states, d_states, dq, dk, dg, dg.stride(0),
            chunks.bounds, chunks.chunks, **settings,
        )  # fmt: skip
    return DeltaInputs(dq, dk, dv, dg.sum(0), d_beta)


def _run_scan(x: DeltaInputs, pairs: Pairs, chunks: Chunks, out: Tensor, states: Tensor | None) -> None:
    handed = _handed_states(x, chunks)
    with _settings(LAUNCHES.scan, x, x.v) as settings:
        for nodes in chunks.levels:
            _scan[len(nodes) * x.g.shape[1] * x.v.shape[2] // settings["BLOCK"],](
                *x, *pairs, out, states, handed, nodes, chunks.bounds, chunks.chunk_bounds,
                chunks.parents, chunks.child_bounds, **settings,
            )  # fmt: skip


def _handed_states(x: DeltaInputs, chunks: Chunks) -> Tensor:
    """Room for what each node hands to its children, or back to its parent."""
    return x.g.new_empty(len(chunks.parents), *x.v.shape[1:], x.k.shape[2])


@contextmanager
def _settings(launch: Launch, x: DeltaInputs, split: Tensor) -> Iterator[dict[str, Any]]:
    """For a kernel that takes the heads of `split` in blocks. Triton reads the variable when it compiles."""
    shape = {"H_K": x.k.shape[1], "H_V": x.v.shape[1], "K": x.k.shape[2], "V": x.v.shape[2]}
    options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages}
    added = not launch.wgmma and "DISABLE_MMA_V3" not in os.environ
    if added:
        os.environ["DISABLE_MMA_V3"] = "1"
    try:
        yield shape | options | {"BLOCK": min(launch.block, split.shape[2])}
    finally:
        if added:
            del os.environ["DISABLE_MMA_V3"]


@triton.jit
def chunk_span(bounds, chunks, chunk):
    """Its first token, and how many it has."""
    node = tl.load(chunks + 2 * chunk)
    start = tl.load(bounds + node) + CHUNK * tl.load(chunks + 2 * chunk + 1)
    return start.to(tl.int64), tl.minimum(tl.load(bounds + node + 1) - start, CHUNK)


@triton.jit
def _tile(x, start, size, head, H: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, TURNED: tl.constexpr):
    """The pointers to a chunk of one head, and their mask. `TURNED`, each token is a column."""
    x += (start * H + head) * DIM
    if TURNED:
        tokens = tl.arange(0, CHUNK)[None, :]
        cols = tl.arange(0, BLOCK)[:, None]
    else:
        tokens = tl.arange(0, CHUNK)[:, None]
        cols = tl.arange(0, BLOCK)[None, :]
    return x + (tokens * (H * DIM) + cols), tokens < size


@triton.jit
def _load(x, start, size, head, H: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, TURNED: tl.constexpr = False):
    pointers, mask = _tile(x, start, size, head, H, DIM, BLOCK, TURNED)
    return tl.load(pointers, mask, 0)


@triton.jit
def _store(x, start, size, head, H: tl.constexpr, DIM: tl.constexpr, tile, TURNED: tl.constexpr = False):
    pointers, mask = _tile(x, start, size, head, H, DIM, tile.shape[0 if TURNED else 1], TURNED)
    tl.store(pointers, tile, mask)


@triton.jit
def _load_gate(x, start, size, head, H: tl.constexpr):
    return tl.load(x + start * H + head + tl.arange(0, CHUNK) * H, tl.arange(0, CHUNK) < size, 0)


@triton.jit
def _store_gate(x, start, size, head, H: tl.constexpr, values):
    tl.store(x + start * H + head + tl.arange(0, CHUNK) * H, values, tl.arange(0, CHUNK) < size)


@triton.jit
def _decays(g, start, size, head, H: tl.constexpr):
    """From the chunk's start to each token, from each token to its end, and over all of it."""
    so_far = _load_gate(g, start, size, head, H)
    last = tl.load(g + (start + size - 1) * H + head)
    return tl.exp2(so_far), tl.exp2(last - so_far), tl.exp2(last)


@triton.jit
def _decay_between(g, start, size, head, H: tl.constexpr):
    """`D`, and zero above its diagonal."""
    so_far = _load_gate(g, start, size, head, H)
    seen = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
    return tl.where(seen, tl.exp2(tl.minimum(so_far[:, None] - so_far[None, :], 0)), 0)


@triton.jit
def _pair_products(a, b, start, size, head, H: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """`a b'` in one chunk and head."""
    total = tl.zeros([CHUNK, CHUNK], tl.float32)
    for first in tl.static_range(0, DIM, BLOCK):
        left = _load(a + first, start, size, head, H, DIM, BLOCK)
        total = tl.dot(left, _load(b + first, start, size, head, H, DIM, BLOCK, True), total)
    return total


@triton.jit
def _state_offsets(first_value, first_key, K: tl.constexpr, VALUES: tl.constexpr, KEYS: tl.constexpr):
    """A state has a row for each column of values, so that it is the left side of every product in a scan."""
    return (first_value + tl.arange(0, VALUES))[:, None] * K + (first_key + tl.arange(0, KEYS))[None, :]


@triton.jit
def _scores(
    q, k, g, scores, bounds, chunks,
    H_K: tl.constexpr, H_V: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % H_V
    start, size = chunk_span(bounds, chunks, tl.program_id(0) // H_V)
    qk = _pair_products(q, k, start, size, head // (H_V // H_K), H_K, K, BLOCK)
    _store(scores, start, size, head, H_V, CHUNK, qk * _decay_between(g, start, size, head, H_V))


@triton.jit
def _scan_work(nodes, bounds, H: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr):
    """This program's node, head and first column of values, and the node's first token and length."""
    first = tl.program_id(0) % (V // BLOCK) * BLOCK
    head = tl.program_id(0) // (V // BLOCK) % H
    node = tl.load(nodes + tl.program_id(0) // (V // BLOCK * H)).to(tl.int64)
    begin = tl.load(bounds + node)
    return node, head, first, begin.to(tl.int64), tl.load(bounds + node + 1) - begin


@triton.jit(do_not_specialize_on_alignment=["nodes"])
def _scan(
    q, k, v, g, beta, inverse, scores, out, states, handed, nodes, bounds, chunk_bounds, parents, child_bounds,
    H_K: tl.constexpr, H_V: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """It writes `o` to `out`. Given `states`, it writes those and `u` instead."""
    node, head, first, begin, length = _scan_work(nodes, bounds, H_V, V, BLOCK)
    key_head = head // (H_V // H_K)
    offs = head * V * K + _state_offsets(first, 0, K, BLOCK, K)
    parent = tl.load(parents + node).to(tl.int64)
    state = tl.load(handed + parent * (H_V * V * K) + offs, parent >= 0, 0)
    first_chunk = tl.load(chunk_bounds + node).to(tl.int64)
    for number in range(tl.cdiv(length, CHUNK)):
        start = begin + number * CHUNK
        size = tl.minimum(length - number * CHUNK, CHUNK)
        keys = _load(k, start, size, key_head, H_K, K, K)
        rounded = state.to(keys.dtype)
        from_start, to_end, whole = _decays(g, start, size, head, H_V)
        missing = _load(v + first, start, size, head, H_V, V, BLOCK, True).to(tl.float32)
        missing -= tl.dot(rounded, tl.trans(keys)) * from_start[None, :]
        missing *= _load_gate(beta, start, size, head, H_V)[None, :]
        u = tl.dot(missing.to(keys.dtype), _load(inverse, start, size, head, H_V, CHUNK, CHUNK, True))
        if states is None:
            o = tl.dot(rounded, _load(q, start, size, key_head, H_K, K, K, True)) * from_start[None, :]
            o = tl.dot(u.to(keys.dtype), _load(scores, start, size, head, H_V, CHUNK, CHUNK, True), o)
            _store(out + first, start, size, head, H_V, V, o, True)
        else:
            tl.store(states + (first_chunk + number) * (H_V * V * K) + offs, rounded)
            _store(out + first, start, size, head, H_V, V, u, True)
        state = tl.dot((u * to_end[None, :]).to(keys.dtype), keys, state * whole)
    if tl.load(child_bounds + node) < tl.load(child_bounds + node + 1):
        tl.store(handed + node * (H_V * V * K) + offs, state)


@triton.jit(do_not_specialize_on_alignment=["nodes"])
def _scan_backward(
    q, k, do_ptr, g, beta, inverse, scores, dv_ptr, d_states, handed,
    nodes, bounds, chunk_bounds, parents, children, child_bounds,
    H_K: tl.constexpr, H_V: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """It writes `dv`, and the gradient of the state at each chunk's end."""
    node, head, first, begin, length = _scan_work(nodes, bounds, H_V, V, BLOCK)
    key_head = head // (H_V // H_K)
    offs = head * V * K + _state_offsets(first, 0, K, BLOCK, K)
    d_state = tl.zeros([BLOCK, K], tl.float32)
    for child in range(tl.load(child_bounds + node), tl.load(child_bounds + node + 1)):
        d_state += tl.load(handed + tl.load(children + child).to(tl.int64) * (H_V * V * K) + offs)
    first_chunk = tl.load(chunk_bounds + node).to(tl.int64)
    count = tl.cdiv(length, CHUNK)
    for done in range(count):
        number = count - 1 - done
        start = begin + number * CHUNK
        size = tl.minimum(length - number * CHUNK, CHUNK)
        keys = _load(k, start, size, key_head, H_K, K, K)
        rounded = d_state.to(keys.dtype)
        tl.store(d_states + (first_chunk + number) * (H_V * V * K) + offs, rounded)
        from_start, to_end, whole = _decays(g, start, size, head, H_V)
        do = _load(do_ptr + first, start, size, head, H_V, V, BLOCK, True)
        du = tl.dot(rounded, tl.trans(keys)) * to_end[None, :]
        du = tl.dot(do, _load(scores, start, size, head, H_V, CHUNK, CHUNK), du)
        dv = tl.dot(du.to(keys.dtype), _load(inverse, start, size, head, H_V, CHUNK, CHUNK))
        dv *= _load_gate(beta, start, size, head, H_V)[None, :]
        _store(dv_ptr + first, start, size, head, H_V, V, dv, True)
        d_state = tl.dot((dv * -from_start[None, :]).to(keys.dtype), keys, d_state * whole)
        queries = _load(q, start, size, key_head, H_K, K, K)
        d_state = tl.dot((do * from_start[None, :]).to(keys.dtype), queries, d_state)
    if tl.load(parents + node) >= 0:
        tl.store(handed + node * (H_V * V * K) + offs, d_state)


@triton.jit
def _pairs_backward(
    q, k, g, u, do, dv, d_qk, d_kk, dg, d_beta, bounds, chunks,
    H_K: tl.constexpr, H_V: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The gradients of `q k'`, `k k'` and `beta`, and what `g` gets through `D`."""
    head = tl.program_id(0) % H_V
    key_head = head // (H_V // H_K)
    start, size = chunk_span(bounds, chunks, tl.program_id(0) // H_V)
    decay = _decay_between(g, start, size, head, H_V)
    diagonal = tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :]
    gradient = _pair_products(do, u, start, size, head, H_V, V, min(V, BLOCK)) * decay
    _store(d_qk, start, size, head, H_V, CHUNK, gradient)
    d_log_decay = tl.where(diagonal, 0, gradient) * _pair_products(q, k, start, size, key_head, H_K, K, BLOCK)
    gradient = _pair_products(dv, u, start, size, head, H_V, V, min(V, BLOCK))
    # `u` is `beta` times something, and `dv` is `beta` times the gradient of `u`.
    _store_gate(d_beta, start, size, head, H_V, tl.sum(tl.where(diagonal, gradient, 0), 1))
    gradient = tl.where(diagonal, 0, -gradient * decay)
    _store(d_kk, start, size, head, H_V, CHUNK, gradient)
    d_log_decay += gradient * _pair_products(k, k, start, size, key_head, H_K, K, BLOCK)
    # Both sums are of the same numbers in fp32, since most of each cancels in the sum over later tokens.
    _store_gate(dg, start, size, head, H_V, tl.sum(d_log_decay, 1) - tl.sum(d_log_decay, 0))


@triton.jit(do_not_specialize=["dg_stride"])
def _keys_backward(
    q, k, g, u, do, dv, d_qk, d_kk, states, d_states, dq_ptr, dk_ptr, dg_ptr, dg_stride, bounds, chunks,
    H_K: tl.constexpr, H_V: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A block of `dq` and `dk`, summed over the heads that share them, and what `g` gets through the states."""
    block = tl.program_id(0) % (K // BLOCK)
    first = block * BLOCK
    key_head = tl.program_id(0) // (K // BLOCK) % H_K
    chunk = (tl.program_id(0) // (K // BLOCK * H_K)).to(tl.int64)
    start, size = chunk_span(bounds, chunks, chunk)
    queries = _load(q + first, start, size, key_head, H_K, K, BLOCK)
    keys = _load(k + first, start, size, key_head, H_K, K, BLOCK)
    dq = tl.zeros([CHUNK, BLOCK], tl.float32)
    dk = tl.zeros([CHUNK, BLOCK], tl.float32)
    for member in range(H_V // H_K):
        head = key_head * (H_V // H_K) + member
        at = (chunk * H_V + head) * (V * K)
        state = tl.load(states + at + _state_offsets(0, first, K, V, BLOCK))
        d_state = tl.load(d_states + at + _state_offsets(0, first, K, V, BLOCK))
        from_start, to_end, whole = _decays(g, start, size, head, H_V)
        d_last = whole * tl.sum(state.to(tl.float32) * d_state.to(tl.float32))

        part = tl.dot(_load(do, start, size, head, H_V, V, V), state) * from_start[:, None]
        dg = tl.sum(part * queries, 1)
        dq += part
        part = tl.dot(_load(dv, start, size, head, H_V, V, V), state) * from_start[:, None]
        dg -= tl.sum(part * keys, 1)
        dk -= part
        part = tl.dot(_load(u, start, size, head, H_V, V, V), d_state) * to_end[:, None]
        written = tl.sum(part * keys, 1)
        dk += part
        dg += tl.where(tl.arange(0, CHUNK) == size - 1, d_last + tl.sum(written), 0) - written
        _store_gate(dg_ptr + block * dg_stride, start, size, head, H_V, dg)

        dq = tl.dot(_load(d_qk, start, size, head, H_V, CHUNK, CHUNK), keys, dq)
        dk = tl.dot(_load(d_qk, start, size, head, H_V, CHUNK, CHUNK, True), queries, dk)
        dk = tl.dot(_load(d_kk, start, size, head, H_V, CHUNK, CHUNK), keys, dk)
        dk = tl.dot(_load(d_kk, start, size, head, H_V, CHUNK, CHUNK, True), keys, dk)
    _store(dq_ptr + first, start, size, key_head, H_K, K, dq)
    _store(dk_ptr + first, start, size, key_head, H_K, K, dk)
