"""Finds rows that ask nearly the same as a given one, and have the same answer."""

import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import NamedTuple

from flash.envs.task import Example

# Two inputs are near-duplicates if they share this much of their words' weight; or the second figure, if one only adds.
LEAST_SHARE = 0.8
LEAST_SHARE_OF_LONGER = 0.6
# difflib's ratio from which two words are one, misspelt.
SAME_WORD = 0.8
MOST_MISSPELT = 4
# Answers of more characters are never quite equal, so they are compared by their words too.
LONG_ANSWER = 200
LEAST_ANSWER_SHARE = 0.6
# How many rows show which words are rare.
SAMPLED_ROWS = 4000
# A row is compared only with inputs of whose word pairs it has a quarter. This many stand for each input.
ANCHORS = 12
RARE_SHARE = 0.01

# Scripts without spaces have a word in about each character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")

Pair = tuple[str, str]


class _Query(NamedTuple):
    example: Example
    words: set[str]
    least_anchors: int


class NearDuplicates:
    """Words weigh by their rarity, so a template that all rows share counts for nothing, and neither does "thx"."""

    def __init__(self, examples: Sequence[Example]) -> None:
        """`examples` must be in an order that their content decides."""
        self._examples = examples
        sample = [_words(example.folded_input) for example in examples[:SAMPLED_ROWS]]
        self._rows_with_word = Counter(word for words in sample for word in set(words))
        self._rows_with_pair = Counter(pair for words in sample for pair in _pairs(words))
        self._sampled = len(sample)

    def of(self, queries: Iterable[Example]) -> dict[int, list[Example]]:
        """By each query's number. It reads all rows once, so many are best asked for together."""
        index: dict[str | None, dict[Pair, list[int]]] = defaultdict(lambda: defaultdict(list))
        asked: dict[int, _Query] = {}
        for query in queries:
            words = _words(query.folded_input)
            anchors = sorted(_pairs(words), key=self._anchor_rank)[:ANCHORS] if words else []
            asked[query.number] = _Query(query, set(words), math.ceil(len(anchors) / 4))
            for pair in anchors:
                index[_answer_class(query)][pair].append(query.number)

        found: dict[int, list[Example]] = {number: [] for number in asked}
        for example in self._examples:
            if anchored := index.get(_answer_class(example)):
                for number in self._matches(example, anchored, asked):
                    found[number].append(example)
        return found

    def _matches(self, example: Example, anchored: dict[Pair, list[int]], asked: dict[int, _Query]) -> Iterator[int]:
        words = _words(example.folded_input)
        hits = Counter(number for pair in anchored.keys() & _pairs(words) for number in anchored[pair])
        for number, count in hits.items():
            query = asked[number]
            if count < query.least_anchors or not self._are_alike(query.words, set(words)):
                continue
            if _answer_class(example) is not None or _have_like_answers(query.example, example):
                yield number

    def _are_alike(self, ours: set[str], theirs: set[str]) -> bool:
        shared = self._weight(ours & theirs)
        apart = self._weight(ours ^ theirs)
        if shared < apart:
            return False
        only_ours, only_theirs = _without_misspelt(ours - theirs, theirs - ours)
        least = LEAST_SHARE if only_ours and only_theirs else LEAST_SHARE_OF_LONGER
        return shared >= least * (shared + self._weight(only_ours | only_theirs))

    def _weight(self, words: set[str]) -> float:
        return math.fsum(math.log((self._sampled + 1) / max(1, self._rows_with_word[word])) for word in words)

    def _anchor_rank(self, pair: Pair) -> tuple[float, int]:
        """Any of the rare pairs will do. The very rarest are often those that differ: an id, or a typo."""
        return max(self._rows_with_pair[pair], RARE_SHARE * self._sampled), zlib.crc32(repr(pair).encode())


def _words(text: str) -> list[str]:
    return _WORD.findall(text)


def _pairs(words: list[str]) -> set[Pair]:
    return set(pairwise(["", *words, ""]))


def _answer_class(example: Example) -> str | None:
    """Equal for equal answers, and None for all the long ones."""
    answer = example.expected or ""
    return answer.casefold().strip(" .!\n") if len(answer) <= LONG_ANSWER else None


def _have_like_answers(one: Example, other: Example) -> bool:
    ours = set(_words((one.expected or "").casefold()))
    theirs = set(_words((other.expected or "").casefold()))
    return len(ours & theirs) >= LEAST_ANSWER_SHARE * len(ours | theirs)


def _without_misspelt(ours: set[str], theirs: set[str]) -> tuple[set[str], set[str]]:
    """Numbers are left alone: another digit makes another question."""
    if len(ours) > MOST_MISSPELT or len(theirs) > MOST_MISSPELT:
        return ours, theirs
    twins = {word: get_close_matches(word, theirs, cutoff=SAME_WORD) for word in ours if word.isalpha()}
    return ours - {word for word in twins if twins[word]}, theirs.difference(*twins.values())
