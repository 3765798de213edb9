"""Deals Samples out to ranks, as equally many packs of about equal size."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from flash.core.sample import Sample
from flash.engine.packing import in_order
from flash.plan.memory import PATH_FACTOR

Hand = list[list[int]]
"""A rank's packs, each as indexes of Samples. One is empty only where there were too few Samples."""


def partition(samples: Sequence[Sample], ranks: int, limit: int | None) -> list[Hand]:
    """`limit` is a tree pack's, in tokens. With None, each Sample is a pack of its own."""
    packs = _cut(samples, ranks, limit) if limit else [(len(one.inputs), [at]) for at, one in enumerate(samples)]
    # Sharded ranks wait for each other at every layer, so packs of like size run at the same time.
    packs = sorted(packs, reverse=True) + [(0, [])] * (-len(packs) % ranks)
    hands: list[Hand] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(packs), ranks):
        lightest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, (size, members) in zip(lightest_first, packs[start : start + ranks], strict=True):
            hands[rank].append(members)
            loads[rank] += size
    return hands


def _cut(samples: Sequence[Sample], ranks: int, limit: int) -> list[tuple[int, list[int]]]:
    """The sizes and members of packs that fill the fewest rounds, with the largest as small as it can be."""
    order, inputs, shared = in_order(samples)
    paths = [0, *accumulate(map(len, inputs))]
    added = [total - repeated for total, repeated in zip(paths, [0, *accumulate(shared)], strict=False)]

    def size(start: int, end: int) -> int:
        return added[end] - added[start] + shared[start]

    def filled_to(most: int) -> list[tuple[int, int]]:
        cuts = [0]
        for at in range(1, len(order)):
            if size(cuts[-1], at + 1) > most or paths[at + 1] - paths[cuts[-1]] > PATH_FACTOR * limit:
                cuts.append(at)
        return list(pairwise([*cuts, len(order)])) if order else []

    fewest = len(filled_to(limit))
    count = min(fewest + -fewest % ranks, len(order))
    spans = filled_to(bisect_left(range(limit), True, key=lambda most: len(filled_to(most)) <= count))
    while len(spans) < count:
        start, end = max((span for span in spans if span[1] - span[0] > 1), key=lambda span: size(*span))
        _, middle = min((max(size(start, at), size(at, end)), at) for at in range(start + 1, end))
        spans.remove((start, end))
        spans += [(start, middle), (middle, end)]
    return [(size(start, end), order[start:end]) for start, end in spans]
