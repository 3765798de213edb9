"""Flash attention over a tree pack, in Triton. A shared prefix is read where it lies, and nothing is summed by atomics.

`qk` holds each token's queries and then its keys. Its values are the last columns of `qkv`.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from flash.engine.kernels.attention_tiles import Tiles, Tiling
from flash.engine.kernels.rowwise import Heads

LOG2_E = tl.constexpr(math.log2(math.e))


def attend(qk: Tensor, qkv: Tensor, heads: Heads, scale: float, tiles: Tiles, out: Tensor) -> Tensor:
    """Returns the log of each query's sum of exponentials, to base 2."""
    tiling, count = tiles.tilings.forward, len(qk)
    # The keys' kernel reads a whole tile of them at a time.
    logs = qk.new_zeros(heads.queries, count + -count % 128, dtype=torch.float32)
    _forward[len(tiles.forward.order) * heads.keys,](
        qk, *_tiled(tiles, tiling.keys, heads, qk, qkv), out, logs, tiles.ends, *tiles.forward,
        count, logs.stride(0), out.stride(0), scale, **_settings(heads, tiling),
    )  # fmt: skip
    return logs


def attend_backward(
    gradient: Tensor,
    qk: Tensor,
    qkv: Tensor,
    output: Tensor,
    logs: Tensor,
    heads: Heads,
    scale: float,
    tiles: Tiles,
    out: Tensor,
) -> None:
    """Writes the gradients of the queries, keys and values side by side to `out`."""
    tiling, count, means = tiles.tilings.queries, len(qk), torch.zeros_like(logs)
    _query_gradient[len(tiles.queries.order) * heads.keys,](
        qk, *_tiled(tiles, tiling.keys, heads, qk, qkv), gradient, output, out, logs, means, tiles.ends, *tiles.queries,
        count, logs.stride(0), output.stride(0), out.stride(0), scale, **_settings(heads, tiling),
    )  # fmt: skip
    tiling, (stretches, splits, slots) = tiles.tilings.keys, tiles.keys
    parts, of_keys = (
        logs.new_empty(slots, tiling.keys, 2 * heads.keys * heads.size),
        out[:, heads.queries * heads.size :],
    )
    _key_gradient[len(stretches) * heads.keys,](
        *_tiled(tiles, tiling.rows, heads, qk, gradient), *_tiled(tiles, tiling.keys, heads, qk, qkv),
        of_keys, parts, logs, means, tiles.ends, stretches, count, logs.stride(0), out.stride(0), scale,
        **_settings(heads, tiling),
    )  # fmt: skip
    if slots:
        width = parts.shape[2]
        block = triton.next_power_of_2(width)
        _sum_parts[len(splits), tiling.keys](parts, splits, of_keys, count, out.stride(0), width, tiling.keys, block)


def _tiled(tiles: Tiles, tokens: int, heads: Heads, *matrices: Tensor) -> list[Any]:
    """What `_tile` reads from."""
    return [TensorDescriptor.from_tensor(x, [tokens, heads.size]) if tiles.tilings.copier else x for x in matrices]


def _settings(heads: Heads, tiling: Tiling) -> dict[str, Any]:
    shape = {"heads": heads.keys, "group": heads.queries // heads.keys, "size": heads.size}
    return shape | {"tall": tiling.rows, "wide": tiling.keys, "num_warps": tiling.warps, "num_stages": tiling.stages}


@triton.jit
def _places(rows, head, stride, group: tl.constexpr, size: tl.constexpr):
    """Where the query heads of `rows` lie in a matrix with one row for each token."""
    return (rows // group * stride + (head * group + rows % group) * size)[:, None] + tl.arange(0, size)[None, :]


@triton.jit
def _tile(source, heads: tl.constexpr, head, start, count, tokens: tl.constexpr, size: tl.constexpr):
    """One of a matrix's `heads`, for that many tokens. Beyond the last token lie zeros."""
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([start, head * size])
    else:
        rows = start + tl.arange(0, tokens)[:, None]
        tile = tl.load(source + (rows * heads + head) * size + tl.arange(0, size)[None, :], rows < count, 0)
    return tile


@triton.jit
def _keys_and_values(
    qk, qkv, head, start, count, heads: tl.constexpr, group: tl.constexpr, tokens: tl.constexpr, size: tl.constexpr
):
    keys = _tile(qk, heads * (group + 1), heads * group + head, start, count, tokens, size)
    return keys, _tile(qkv, heads * (group + 2), heads * (group + 1) + head, start, count, tokens, size)


@triton.jit
def _hide_unseen(scores, tokens, keys, ends, count, code):
    if (code & 1) != 0:
        until = tl.load(ends + keys, keys < count, 0)
        seen = (keys[None, :] <= tokens[:, None]) & (tokens[:, None] < until[None, :])
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["count"])
def _forward(
    qk, qk_tiles, qkv_tiles, out, logs, ends, order, bounds, tiles, count, log_stride, out_stride, scale,
    heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr, tall: tl.constexpr, wide: tl.constexpr,
):  # fmt: skip
    tile, head = tl.load(order + tl.program_id(0) // heads), tl.program_id(0) % heads
    rows = tile * tall + tl.arange(0, tall)
    inside = rows < count * group
    q = tl.load(qk + _places(rows, head, heads * (group + 1) * size, group, size), inside[:, None], 0)
    # Finite, because a row may see nothing of the first tiles.
    highest, total = tl.full([tall], -1e30, tl.float32), tl.zeros([tall], tl.float32)
    result = tl.zeros([tall, size], tl.float32)
    for visit in range(tl.load(bounds + tile), tl.load(bounds + tile + 1)):
        code = tl.load(tiles + visit)
        start = (code >> 1) * wide
        k, v = _keys_and_values(qk_tiles, qkv_tiles, head, start, count, heads, group, wide, size)
        scores = _hide_unseen(tl.dot(q, tl.trans(k)), rows // group, start + tl.arange(0, wide), ends, count, code)
        higher = tl.maximum(highest, tl.max(scores, 1) * (scale * LOG2_E))
        weights, shrink = tl.exp2(scores * (scale * LOG2_E) - higher[:, None]), tl.exp2(highest - higher)
        highest, total = higher, total * shrink + tl.sum(weights, 1)
        result = tl.dot(weights.to(v.dtype), v, result * shrink[:, None])
    total = tl.where(inside, total, 1)
    tl.store(out + _places(rows, head, out_stride, group, size), result * (1 / total)[:, None], inside[:, None])
    tl.store(logs + (head * group + rows % group) * log_stride + rows // group, highest + tl.log2(total), inside)


@triton.jit(do_not_specialize=["count"])
def _query_gradient(
    qk, qk_tiles, qkv_tiles, gradient, output, out, logs, means, ends, order, bounds, tiles,
    count, log_stride, output_stride, out_stride, scale,
    heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr, tall: tl.constexpr, wide: tl.constexpr,
):  # fmt: skip
    """It also writes each query's mean of its weights' gradients, which the keys' kernel needs."""
    tile, head = tl.load(order + tl.program_id(0) // heads), tl.program_id(0) % heads
    rows = tile * tall + tl.arange(0, tall)
    inside, own = rows < count * group, (head * group + rows % group) * log_stride + rows // group
    q = tl.load(qk + _places(rows, head, heads * (group + 1) * size, group, size), inside[:, None], 0)
    g = tl.load(gradient + _places(rows, head, heads * group * size, group, size), inside[:, None], 0)
    o = tl.load(output + _places(rows, head, output_stride, group, size), inside[:, None], 0)
    log, mean = tl.load(logs + own, inside, 0), tl.sum(g.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(means + own, mean, inside)
    result = tl.zeros([tall, size], tl.float32)
    for visit in range(tl.load(bounds + tile), tl.load(bounds + tile + 1)):
        code = tl.load(tiles + visit)
        start = (code >> 1) * wide
        k, v = _keys_and_values(qk_tiles, qkv_tiles, head, start, count, heads, group, wide, size)
        of_weights = tl.dot(g, tl.trans(v))
        scores = _hide_unseen(tl.dot(q, tl.trans(k)), rows // group, start + tl.arange(0, wide), ends, count, code)
        weights = tl.exp2(scores * (scale * LOG2_E) - log[:, None])
        result = tl.dot((weights * (of_weights - mean[:, None])).to(k.dtype), k, result)
    tl.store(out + _places(rows, head, out_stride, group, size), result * scale, inside[:, None])


@triton.jit(do_not_specialize=["count"])
def _key_gradient(
    query_tiles, gradient_tiles, qk_tiles, qkv_tiles, out, parts, logs, means, ends, stretches,
    count, log_stride, out_stride, scale,
    heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr, tall: tl.constexpr, wide: tl.constexpr,
):  # fmt: skip
    stretch, head = stretches + tl.program_id(0) // heads * 4, tl.program_id(0) % heads
    first_key, first_tile, tiles = tl.load(stretch) * wide, tl.load(stretch + 1), tl.load(stretch + 2)
    keys = first_key + tl.arange(0, wide)
    k, v = _keys_and_values(qk_tiles, qkv_tiles, head, first_key, count, heads, group, wide, size)
    until = tl.load(ends + keys, keys < count, 0)
    of_k, of_v = tl.zeros([wide, size], tl.float32), tl.zeros([wide, size], tl.float32)
    for visit in range(tiles * group):
        start, own = (first_tile + visit // group) * tall, head * group + visit % group
        tokens = start + tl.arange(0, tall)
        q = _tile(query_tiles, heads * (group + 1), own, start, count, tall, size)
        g = _tile(gradient_tiles, heads * group, own, start, count, tall, size)
        log, mean = tl.load(logs + own * log_stride + tokens), tl.load(means + own * log_stride + tokens)
        scores, of_weights = tl.dot(k, tl.trans(q)), tl.dot(v, tl.trans(g))
        seen = (keys[:, None] <= tokens[None, :]) & (tokens[None, :] < until[:, None])
        weights = tl.exp2(tl.where(seen, scores * (scale * LOG2_E) - log[None, :], float("-inf")))
        of_v = tl.dot(weights.to(g.dtype), g, of_v)
        of_k = tl.dot((weights * (of_weights - mean[None, :])).to(q.dtype), q, of_k)
    slot, columns = tl.load(stretch + 3), head * size + tl.arange(0, size)[None, :]
    if slot < 0:
        places = out + keys[:, None] * out_stride + columns
        tl.store(places, of_k * scale, keys[:, None] < count)
        tl.store(places + heads * size, of_v, keys[:, None] < count)
    else:
        part = parts + (slot * wide + tl.arange(0, wide))[:, None] * (2 * heads * size) + columns
        tl.store(part, of_k * scale)
        tl.store(part + heads * size, of_v)


@triton.jit(do_not_specialize=["count"])
def _sum_parts(parts, splits, out, count, out_stride, width: tl.constexpr, wide: tl.constexpr, block: tl.constexpr):
    split, columns = splits + tl.program_id(0) * 3, tl.arange(0, block)
    key, total = tl.load(split) * wide + tl.program_id(1), tl.zeros([block], tl.float32)
    for slot in range(tl.load(split + 1), tl.load(split + 2)):
        total += tl.load(parts + (slot * wide + tl.program_id(1)) * width + columns, columns < width, 0)
    tl.store(out + key * out_stride + columns, total, (columns < width) & (key < count))
