"""Two indexes of the inputs whose near-duplicates are sought. Each names those that a row is worth comparing with."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy

Pair = tuple[str, str]
Words = tuple[str, ...]

# A lighter word stands in nine rows of ten. It is taken to be shared, which spares the longest lists.
LEAST_INDEXED_WEIGHT = 0.1
_ROUNDING = 1e-6


class Query(NamedTuple):
    """An input whose near-duplicates are sought."""

    number: int
    answer: str | None
    words: Words
    anchors: frozenset[Pair]
    """Some of its word pairs. A near-duplicate has a quarter of them."""

    @property
    def least_anchors(self) -> int:
        return math.ceil(len(self.anchors) / 4)


def word_pairs(words: Words) -> Iterable[Pair]:
    """The start and the end count as empty words."""
    return pairwise(["", *words, ""])


class AnchorIndex:
    """Quick where anchors are rare, as in prose."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self._queries = queries
        self._least = [query.least_anchors for query in queries]
        self._with_pair: dict[Pair, list[int]] = defaultdict(list)
        for index, query in enumerate(queries):
            for pair in query.anchors:
                self._with_pair[pair].append(index)

    def candidates(self, words: Words) -> list[Query]:
        """The queries of whose anchors these words have enough."""
        hits: dict[int, int] = {}
        shared = self._with_pair.keys() & word_pairs(words)
        for index in chain.from_iterable(map(self._with_pair.__getitem__, shared)):
            hits[index] = hits.get(index, 0) + 1
        return [self._queries[index] for index, count in hits.items() if count >= self._least[index]]


class WeightIndex:
    """For inputs that fill a template, or have few words, so that most rows have most queries' anchors."""

    def __init__(self, queries: Sequence[Query], weight_of: Callable[[str], float]) -> None:
        self._queries = queries
        self._weight_of = weight_of
        self._total = numpy.zeros(len(queries))
        self._unindexed = numpy.zeros(len(queries))
        with_word: dict[str, list[int]] = defaultdict(list)
        for index, query in enumerate(queries):
            for word in set(query.words):
                self._total[index] += weight_of(word)
                if weight_of(word) < LEAST_INDEXED_WEIGHT:
                    self._unindexed[index] += weight_of(word)
                else:
                    with_word[word].append(index)
        self._with_word = {word: numpy.array(indices) for word, indices in with_word.items()}

    def candidates(self, words: Words) -> list[Query]:
        """Those of `AnchorIndex`, less some that share less weight with these words than they differ by."""
        distinct = set(words)
        shared = self._unindexed.copy()
        for word in self._with_word.keys() & distinct:
            shared[self._with_word[word]] += self._weight_of(word)
        total = sum(map(self._weight_of, distinct))
        is_near = 3 * shared - self._total >= total - _ROUNDING
        near = [self._queries[index] for index in is_near.nonzero()[0].tolist()]
        pairs = set(word_pairs(words)) if near else set()
        return [query for query in near if len(query.anchors & pairs) >= query.least_anchors]
