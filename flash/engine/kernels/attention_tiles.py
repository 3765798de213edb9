"""Which tiles of a pack's attention hold any work, and in which order the GPU takes them.

A pack lies in depth-first order, so the tokens that see a token follow it without a gap, up to its *end*:
query i sees key j if j <= i < ends[j].
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from flash.engine.kernels.rowwise import Heads
from flash.engine.packing import Pack

# No program of the keys' kernel gets more than one in this many of its work, which is half of what a core holds.
PROGRAMS = 512
SHORTEST_STRETCH = 256


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Tilings(NamedTuple):
    """For the forward kernel, and for the gradients of the queries and of the keys and values.

    In the first two, a token has one row for each of the heads that share a key head.
    """

    forward: Tiling
    queries: Tiling
    keys: Tiling
    copier: bool = False
    """Whether the GPU has a unit that copies tiles. Where Triton has to imitate one, the kernels get slow."""


HOPPER = Tilings(Tiling(64, 32, 4, 3), Tiling(128, 32, 4, 3), Tiling(32, 64, 4, 3), copier=True)
# These fit the 99 KiB of shared memory that the smallest supported GPUs have.
OTHERS = Tilings(Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 2))


class Visits(NamedTuple):
    """For each tile of rows, the tiles of keys that it sees."""

    order: Tensor
    bounds: Tensor
    tiles: Tensor
    """Twice a tile's number, plus one if any row does not see all of it."""


class Stretches(NamedTuple):
    """For each tile of keys, the tiles of rows that see it. A shared prefix has so many that they are split."""

    stretches: Tensor
    """The tile of keys, the first tile of rows, how many there are, and the slot for a partial result or -1."""
    splits: Tensor
    """A tile of keys that was split, and the bounds of its slots."""
    slots: int


class Tiles(NamedTuple):
    tilings: Tilings
    ends: Tensor
    forward: Visits
    queries: Visits
    keys: Stretches


def tiles_of(pack: Pack, heads: Heads, tilings: Tilings, to_device: Callable[..., Tensor]) -> Tiles:
    ends, group = np.zeros(len(pack.tokens), np.int32), heads.queries // heads.keys
    np.maximum.at(ends, pack.paths, np.repeat(pack.segment_bounds[1:], np.diff(pack.path_bounds)))
    forward, queries = (Visits(*(to_device(x, np.int32) for x in _visits(ends, group, one))) for one in tilings[:2])
    stretches, splits, slots = _stretches(ends, heads.keys, tilings.keys)
    keys = Stretches(to_device(stretches, np.int32), to_device(splits, np.int32), slots)
    return Tiles(tilings, to_device(ends), forward, queries, keys)


def _visits(ends: np.ndarray, group: int, tiling: Tiling) -> tuple[np.ndarray, ...]:
    rows, starts = np.arange(0, len(ends) * group, tiling.rows), np.arange(0, len(ends), tiling.keys)
    first, last = rows // group, np.minimum((rows + tiling.rows - 1) // group, len(ends) - 1)
    seen = (starts <= last[:, None]) & (np.maximum.reduceat(ends, starts) > first[:, None])
    row, tile = np.nonzero(seen)
    whole = (starts[tile] + tiling.keys - 1 <= first[row]) & (np.minimum.reduceat(ends, starts)[tile] > last[row])
    counts = seen.sum(1)
    # Long ones first, so that none is left to run alone. Only roughly, since neighbours read the same keys.
    order = np.argsort(-(counts // counts.mean()), kind="stable")
    return order, np.concatenate([[0], counts.cumsum()]), 2 * tile + ~whole


def _stretches(ends: np.ndarray, key_heads: int, tiling: Tiling) -> tuple[list[list[int]], list[list[int]], int]:
    starts = np.arange(0, len(ends), tiling.keys)
    firsts = starts // tiling.rows
    counts = -(-np.maximum.reduceat(ends, starts) // tiling.rows) - firsts
    most = max(SHORTEST_STRETCH // tiling.rows, int(counts.sum()) * key_heads // PROGRAMS)
    stretches, splits, slots = [], [], 0
    for tile, (first, count) in enumerate(zip(firsts.tolist(), counts.tolist(), strict=True)):
        if count <= most:
            stretches.append([tile, first, count, -1])
            continue
        for done in range(0, count, most):
            stretches.append([tile, first + done, min(most, count - done), slots + done // most])
        splits.append([tile, slots, slots := stretches[-1][3] + 1])
    return sorted(stretches, key=lambda stretch: -stretch[2]), splits, slots
