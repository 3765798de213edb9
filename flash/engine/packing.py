"""Lays Samples out as tree packs, in which a prefix that several Samples share stands once.

In sorted order, each Sample shares its longest prefix with the one before it. So it adds one *segment* to the pack,
the tokens after that prefix, and those tokens attend to the Sample's whole *path*: the places of all its tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from flash.core.sample import Sample, told_apart
from flash.plan.memory import PATH_FACTOR
from flash.plan.work import ROOM_COST


@dataclass(frozen=True)
class Pack:
    members: list[int]
    """Which of the Samples it holds."""
    owners: list[Sample]
    """For each segment, the one that added it."""
    tokens: np.ndarray
    positions: np.ndarray
    paths: np.ndarray
    """For one segment after another, the places in the pack that it attends to."""
    segment_bounds: np.ndarray
    path_bounds: np.ndarray
    predictors: np.ndarray
    """For each member's trained tokens in turn, the place whose output predicts it."""


def make_packs(samples: Sequence[Sample], limit: int, copied_paths: bool = True) -> list[Pack]:
    """Packs of at most `limit` tokens; a longer Sample gets a pack of its own.

    Where attention copies each path's keys and values, the paths' lengths are bounded too.
    """
    order, inputs, shared = in_order(samples)
    lengths = [len(tokens) for tokens in inputs]
    packs = []
    start = 0
    while start < len(order):
        end = _end_of_pack(lengths, shared, start, limit, PATH_FACTOR * limit if copied_paths else math.inf)
        packs.append(_lay_out(samples, order[start:end], inputs[start:end], [0, *shared[start + 1 : end]]))
        start = end
    return packs


def in_order(samples: Sequence[Sample]) -> tuple[list[int], list[np.ndarray], list[int]]:
    """The Samples' indexes, sorted; their inputs; and how many of these each shares with the one before it."""
    keys = [(sample.latent, told_apart(sample.inputs, sample.images)) for sample in samples]
    order = sorted(range(len(samples)), key=keys.__getitem__)
    marked = {index: np.array(keys[index][1]) for index in order}
    shared = [shared_length(marked[a], marked[b]) if keys[a][0] == keys[b][0] else 0 for a, b in pairwise(order)]
    inputs = [np.array(samples[index].inputs) if samples[index].images else marked[index] for index in order]
    return order, inputs, [0, *shared]


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _end_of_pack(lengths: list[int], shared: list[int], start: int, limit: int, path_limit: float) -> int:
    """Where to close the pack: nearly full, but rather between two groups than through a long prompt."""
    size = paths = lengths[start]
    costs = {}
    for end in range(start + 1, len(lengths)):
        costs[end] = shared[end] + ROOM_COST * (limit - size)
        size += lengths[end] - shared[end]
        paths += lengths[end]
        if size > limit or paths > path_limit:
            return min(costs, key=costs.__getitem__)
    return len(lengths)


def _lay_out(samples: Sequence[Sample], members: list[int], inputs: list[np.ndarray], shared: list[int]) -> Pack:
    owners = []
    segments = []
    positions = []
    paths = []
    predictors = []
    path = np.arange(0)
    size = 0
    for member, tokens, common in zip(members, inputs, shared, strict=True):
        added = len(tokens) - common
        path = np.concatenate([path[:common], np.arange(size, size + added)])
        predictors.append(path[np.array(samples[member].trained) - 1])
        if added:  # A Sample that repeats the last one adds only its targets.
            owners.append(samples[member])
            segments.append(tokens[common:])
            positions.append(np.arange(common, len(tokens)))
            paths.append(path)
            size += added
    return Pack(
        members=members,
        owners=owners,
        tokens=np.concatenate(segments),
        positions=np.concatenate(positions),
        paths=np.concatenate(paths),
        segment_bounds=np.cumsum([0, *map(len, segments)], dtype=np.int32),
        path_bounds=np.cumsum([0, *map(len, paths)], dtype=np.int32),
        predictors=np.concatenate(predictors),
    )
