"""Finds rows that ask nearly the same as a given one, and have the same answer."""

import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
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
# Answers of more words are seldom quite equal, so they are compared by their words too.
SHORT_ANSWER_WORDS = 4
LEAST_ANSWER_SHARE = 0.6
# How many rows show which words are rare.
SAMPLED_ROWS = 4000
# An input whose every word stands in more of the rows, as a board or a string of digits does, is told by their order.
COMMON_SHARE = 0.2
# A row is compared only with inputs of whose word pairs it has a quarter. This many stand for each input.
ANCHORS = 12
RARE_SHARE = 0.01

# Scripts without spaces have a word in about each character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")

Pair = tuple[str, str]
Words = tuple[str, ...]


class _Query(NamedTuple):
    example: Example
    words: Words
    least_anchors: int


class NearDuplicates:
    """Words weigh by their rarity, so a template that all rows share counts for nothing, and neither does "thx"."""

    def __init__(self, examples: Sequence[Example], are_linked: Callable[[Example, Example], bool]) -> None:
        """`examples` must be in an order that their content decides. Rows that `are_linked` need no comparing."""
        self._examples = examples
        self._are_linked = are_linked
        sample = [_words(example.folded_input) for example in examples[:SAMPLED_ROWS]]
        self._rows_with_word = Counter(word for words in sample for word in set(words))
        self._rows_with_pair = Counter(pair for words in sample for pair in _pairs(words))
        self._sampled = len(sample)

    def of(self, queries: Iterable[Example]) -> dict[int, list[Example]]:
        """By each query's number. It reads all rows once, so many are best asked for together."""
        anchored: dict[str | None, dict[Pair, list[int]]] = defaultdict(lambda: defaultdict(list))
        asked: dict[int, _Query] = {}
        for example in queries:
            words = _words(example.folded_input)
            anchors = self._anchors(words)
            asked[example.number] = _Query(example, words, math.ceil(len(anchors) / 4))
            for pair in anchors:
                anchored[_answer_class(example)][pair].append(example.number)

        found: dict[int, list[Example]] = {number: [] for number in asked}
        with_words: dict[Words, list[Example]] = {query.words: [] for query in asked.values() if query.words}
        with_skeleton: dict[Words, list[Example]] = {_skeleton(words): [] for words in with_words}
        for example in self._examples:
            words = _words(example.folded_input)
            with_words.get(words, []).append(example)
            with_skeleton.get(_skeleton(words), []).append(example)
            for number in self._matches(example, words, anchored.get(_answer_class(example), {}), asked):
                found[number].append(example)

        # Where rows that differ only in their numbers all have one answer, those numbers are ids or times.
        same_text = {
            skeleton: rows
            for skeleton, rows in with_skeleton.items()
            if self._has_rare_word(skeleton) and _have_one_answer(rows)
        }
        for number, query in asked.items():
            found[number] += [row for row in with_words.get(query.words, ()) if _same_answer(query.example, row)]
            found[number] += same_text.get(_skeleton(query.words), ())
        return found

    def _matches(
        self, example: Example, words: Words, anchored: dict[Pair, list[int]], asked: dict[int, _Query]
    ) -> Iterator[int]:
        if not anchored:
            return
        hits = Counter(number for pair in anchored.keys() & _pairs(words) for number in anchored[pair])
        for number, count in hits.items():
            query = asked[number]
            if count < query.least_anchors or self._are_linked(query.example, example):
                continue
            if self._are_alike(set(query.words), set(words)) and _same_answer(query.example, example):
                yield number

    def _are_alike(self, ours: set[str], theirs: set[str]) -> bool:
        shared = self._weight(ours & theirs)
        if shared < self._weight(ours ^ theirs):
            return False
        only_ours, only_theirs = _without_misspelt(ours - theirs, theirs - ours)
        least = LEAST_SHARE if only_ours and only_theirs else LEAST_SHARE_OF_LONGER
        return shared >= least * (shared + self._weight(only_ours | only_theirs))

    def _weight(self, words: set[str]) -> float:
        return math.fsum(math.log((self._sampled + 1) / max(1, self._rows_with_word[word])) for word in words)

    def _has_rare_word(self, words: Words) -> bool:
        return any(self._rows_with_word[word] <= COMMON_SHARE * self._sampled for word in words)

    def _anchors(self, words: Words) -> list[Pair]:
        """Any of the rare pairs will do. The very rarest are often those that differ: an id, or a typo."""
        if not self._has_rare_word(words):
            return []

        def rank(pair: Pair) -> tuple[float, int]:
            return max(self._rows_with_pair[pair], RARE_SHARE * self._sampled), zlib.crc32(repr(pair).encode())

        return sorted(_pairs(words), key=rank)[:ANCHORS]


def _words(text: str) -> Words:
    return tuple(_WORD.findall(text))


def _pairs(words: Words) -> set[Pair]:
    return set(pairwise(["", *words, ""]))


def _skeleton(words: Words) -> Words:
    """Without those that hold a digit, or could be a part of a UUID."""
    return tuple(word for word in words if word.isalpha() and word.strip("abcdef"))


def _answer_class(example: Example) -> str | None:
    """Equal for equal answers, and None for all the long ones."""
    answer = example.expected or ""
    is_short = len(answer.split(maxsplit=SHORT_ANSWER_WORDS)) <= SHORT_ANSWER_WORDS
    return answer.casefold().strip(" .!\n") if is_short else None


def _same_answer(one: Example, other: Example) -> bool:
    ours, theirs = _answer_class(one), _answer_class(other)
    if ours is not None or theirs is not None:
        return ours == theirs
    our_words, their_words = (set(_words(str(example.expected).casefold())) for example in (one, other))
    return len(our_words & their_words) >= LEAST_ANSWER_SHARE * len(our_words | their_words)


def _have_one_answer(rows: Sequence[Example]) -> bool:
    return bool(rows) and rows[0].expected is not None and all(row.expected == rows[0].expected for row in rows)


def _without_misspelt(ours: set[str], theirs: set[str]) -> tuple[set[str], set[str]]:
    """Numbers are left alone: another digit makes another question."""
    if len(ours) > MOST_MISSPELT or len(theirs) > MOST_MISSPELT:
        return ours, theirs
    twins = {word: get_close_matches(word, theirs, cutoff=SAME_WORD) for word in ours if word.isalpha()}
    return ours - {word for word in twins if twins[word]}, theirs.difference(*twins.values())
