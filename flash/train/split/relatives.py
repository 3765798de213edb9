"""The rows that would give a case away if they were trained on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from flash.envs.task import Example
from flash.train.split.conversations import Conversations
from flash.train.split.near_duplicates import NearDuplicates


class Family(NamedTuple):
    example: Example
    conversation: list[Example]
    """The rows that can be cases together with it, itself among them."""
    rows: list[Example]
    """Those, with their repeats and near-duplicates."""


class Repeats:
    """Relates only rows with the same input."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._by_key: dict[str, list[Example]] = defaultdict(list)
        for example in examples:
            self._by_key[example.key].append(example)

    def families(self, examples: Iterable[Example], batch: int) -> Iterator[Family]:
        """In order. `batch` is about how many will be asked for."""
        return (Family(example, [example], self._by_key[example.key]) for example in examples)

    def as_case(self, example: Example) -> Example | None:
        return example


class Relatives(Repeats):
    """Also relates the rows of one conversation, and near-duplicates with the same answer."""

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__(examples)
        self._usable = [row for key in sorted(self._by_key) for row in self._by_key[key] if not row.flaw]
        self._similar: dict[int, list[Example]] = {}

    def families(self, examples: Iterable[Example], batch: int) -> Iterator[Family]:
        waiting = iter(examples)
        while some := list(islice(waiting, batch)):
            members = {one.number: one for example in some for one in self._conversations.members(example)}
            if unknown := [one for number, one in members.items() if number not in self._similar]:
                self._similar |= self._near_duplicates.of(unknown)
            yield from map(self._family, some)
            batch *= 2

    def as_case(self, example: Example) -> Example | None:
        return self._conversations.as_case(example)

    def _family(self, example: Example) -> Family:
        conversation = self._conversations.members(example)
        rows: dict[int, Example] = {}
        for member in conversation:
            rows |= {one.number: one for one in self._conversations.neighbours(member)}
            for twin in [*self._by_key[member.key], *self._similar[member.number]]:
                rows |= {one.number: one for one in self._conversations.members(twin)}
        return Family(example, sorted(conversation, key=lambda one: one.key), list(rows.values()))

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._usable)

    @cached_property
    def _near_duplicates(self) -> NearDuplicates:
        return NearDuplicates(self._usable)


def clusters(relatives: Relatives, cases: Sequence[Example]) -> dict[int, str]:
    """For each case's number, a name that it shares with the cases that are related to it, also through others."""
    leader = {case.number: case for case in cases}

    def leader_of(number: int) -> Example:
        while leader[number].number != number:
            leader[number] = leader[leader[number].number]
            number = leader[number].number
        return leader[number]

    for family in relatives.families(cases, len(cases)):
        for row in family.rows:
            if row.number in leader:
                pair = leader_of(family.example.number), leader_of(row.number)
                first, second = sorted(pair, key=lambda one: (one.key, one.number))
                leader[second.number] = first
    return {case.number: leader_of(case.number).key for case in cases}
