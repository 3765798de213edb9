"""The block-sparse mask of a pack's attention: which tiles hold any work, and in which order the GPU takes them.

A pack lies in depth-first order, so the tokens that see a token follow it without a gap, up to its *end*:
query i sees key j if j <= i < ends[j].
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from flash.engine.packing import Pack

# No program of the dk and dv kernel gets more than one in this many of its work, which is half of what an SM holds.
PROGRAMS = 512
SHORTEST_SPAN = 256


class Heads(NamedTuple):
    """The numbers of query heads and of KV heads, and the head dimension."""

    queries: int
    keys: int
    size: int


class Tiling(NamedTuple):
    """A kernel's launch settings. A tile has `block_m` rows of queries and `block_n` keys."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


class Tilings(NamedTuple):
    """For each of the three kernels. In the first two, a token has one row for each query head of a KV head."""

    forward: Tiling
    dq: Tiling
    dkdv: Tiling
    tma: bool = False
    """Whether the GPU has a unit that copies tiles. Where Triton has to imitate one, the kernels get slow."""


HOPPER = Tilings(Tiling(64, 32, 4, 3), Tiling(128, 32, 4, 3), Tiling(32, 64, 4, 3), tma=True)
# These fit the 99 KiB of shared memory that the smallest supported GPUs have.
OTHERS = Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 2))


class KeyTiles(NamedTuple):
    """For each tile of rows, the tiles of keys that it sees."""

    order: Tensor
    bounds: Tensor
    tiles: Tensor
    """Twice a tile's number, plus one if any row does not see all of it."""


class QuerySpans(NamedTuple):
    """For each tile of keys, the tiles of rows that see it. A shared prefix has so many that they are split."""

    spans: Tensor
    """The tile of keys, the first tile of rows, how many there are, and the slot for a partial result or -1."""
    splits: Tensor
    """A tile of keys that was split, and the bounds of its slots."""
    slots: int


class Tiles(NamedTuple):
    """The work of each kernel, for one pack."""

    tilings: Tilings
    ends: Tensor
    forward: KeyTiles
    dq: KeyTiles
    dkdv: QuerySpans


def tiles_of(pack: Pack, heads: Heads, tilings: Tilings, to_device: Callable[..., Tensor]) -> Tiles:
    """Worked out on the host, once for all layers."""
    ends = np.zeros(len(pack.tokens), np.int32)
    np.maximum.at(ends, pack.paths, np.repeat(pack.segment_bounds[1:], np.diff(pack.path_bounds)))
    group = heads.queries // heads.keys
    forward = KeyTiles._make(to_device(x, np.int32) for x in _key_tiles(ends, group, tilings.forward))
    dq = KeyTiles._make(to_device(x, np.int32) for x in _key_tiles(ends, group, tilings.dq))
    spans, splits, slots = _query_spans(ends, heads.keys, tilings.dkdv)
    dkdv = QuerySpans(to_device(spans, np.int32), to_device(splits, np.int32), slots)
    return Tiles(tilings, to_device(ends), forward, dq, dkdv)


def _key_tiles(ends: np.ndarray, group: int, tiling: Tiling) -> tuple[np.ndarray, ...]:
    rows = np.arange(0, len(ends) * group, tiling.block_m)
    starts = np.arange(0, len(ends), tiling.block_n)
    first = rows // group
    last = np.minimum((rows + tiling.block_m - 1) // group, len(ends) - 1)
    seen = (starts <= last[:, None]) & (np.maximum.reduceat(ends, starts) > first[:, None])
    row, tile = np.nonzero(seen)
    whole = (starts[tile] + tiling.block_n - 1 <= first[row]) & (np.minimum.reduceat(ends, starts)[tile] > last[row])
    counts = seen.sum(1)
    # Long ones first, so that none is left to run alone. Only roughly, since neighbours read the same keys.
    order = np.argsort(-(counts // counts.mean()), kind="stable")
    return order, np.concatenate([[0], counts.cumsum()]), 2 * tile + ~whole


def _query_spans(ends: np.ndarray, kv_heads: int, tiling: Tiling) -> tuple[list[list[int]], list[list[int]], int]:
    starts = np.arange(0, len(ends), tiling.block_n)
    firsts = starts // tiling.block_m
    counts = -(-np.maximum.reduceat(ends, starts) // tiling.block_m) - firsts
    most = max(SHORTEST_SPAN // tiling.block_m, int(counts.sum()) * kv_heads // PROGRAMS)
    spans = []
    splits = []
    slots = 0
    for tile, (first, count) in enumerate(zip(firsts.tolist(), counts.tolist(), strict=True)):
        if count <= most:
            spans.append([tile, first, count, -1])
            continue
        splits.append([tile, slots, slots + -(-count // most)])
        for done in range(0, count, most):
            spans.append([tile, first + done, min(most, count - done), slots])
            slots += 1
    return sorted(spans, key=lambda span: -span[2]), splits, slots
