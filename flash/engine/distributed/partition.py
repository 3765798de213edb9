"""Partitions Samples among data parallel ranks, as equally many micro-batches of about equal size."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from flash.core.sample import Sample
from flash.engine.packing import SortedSamples
from flash.plan.memory import PATH_FACTOR


def partition(samples: Sequence[Sample], ranks: int, limit: int | None) -> list[list[list[int]]]:
    """Each rank's micro-batches, as indexes of Samples. One is empty only where there were too few Samples.

    `limit` is a tree pack's, in tokens. With None, each Sample is a micro-batch of its own.
    """
    packs = _even_packs(samples, ranks, limit) if limit else [(len(one.inputs), [at]) for at, one in enumerate(samples)]
    # Sharded ranks wait for each other at every layer, so packs of like size run at the same time.
    packs = sorted(packs, reverse=True) + [(0, [])] * (-len(packs) % ranks)
    micro_batches: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(packs), ranks):
        lightest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, (size, members) in zip(lightest_first, packs[start : start + ranks], strict=True):
            micro_batches[rank].append(members)
            loads[rank] += size
    return micro_batches


def _even_packs(samples: Sequence[Sample], ranks: int, limit: int) -> list[tuple[int, list[int]]]:
    """The sizes and members of packs that fill the fewest rounds, with the largest as small as it can be."""
    ordered = SortedSamples(samples)
    size = ordered.size
    filled_to = partial(ordered.cut, path_limit=PATH_FACTOR * limit, fill=True)
    fewest = len(filled_to(limit))
    count = min(fewest + -fewest % ranks, len(samples))
    spans = filled_to(bisect_left(range(limit), True, key=lambda most: len(filled_to(most)) <= count))
    while len(spans) < count:
        start, end = max((span for span in spans if span[1] - span[0] > 1), key=lambda span: size(*span))
        _, middle = min((max(size(start, at), size(at, end)), at) for at in range(start + 1, end))
        spans.remove((start, end))
        spans += [(start, middle), (middle, end)]
    return [(size(start, end), ordered.order[start:end]) for start, end in spans]
