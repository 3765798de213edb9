"""The rows that would give a case away if they were trained on. A row is named by its example's number."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from flash.data.splits.conversations import Conversations
from flash.data.splits.near_duplicates import NearDuplicates
from flash.data.tables.examples import ExampleTable
from flash.data.task import Example


class RelatedRows(NamedTuple):
    """A row and its relatives."""

    number: int
    conversation: list[int]
    """The rows that can be cases together with it, itself among them."""
    rows: list[int]
    """Those, with their repeats and near-duplicates."""


class Repeats:
    """Relates only rows with the same input."""

    def __init__(self, examples: ExampleTable, among: Iterable[int]) -> None:
        self._key_of = examples.keys.__getitem__
        self._by_key = sorted(among, key=self._key_of)

    def families(self, numbers: Iterable[int], batch: int) -> Iterator[RelatedRows]:
        """In order. `batch` is about how many will be asked for."""
        return (RelatedRows(number, [number], self._repeats(number)) for number in numbers)

    def as_case(self, example: Example) -> Example | None:
        """As it is scored, if it can be."""
        return example

    def _repeats(self, number: int) -> list[int]:
        key = self._key_of(number)
        start = bisect_left(self._by_key, key, key=self._key_of)
        return self._by_key[start : bisect_right(self._by_key, key, key=self._key_of)]


class Relatives(Repeats):
    """Also relates the rows of one conversation, and near-duplicates with the same answer."""

    def __init__(self, examples: ExampleTable) -> None:
        super().__init__(examples, range(len(examples)))
        self._examples = examples
        has_flaw = examples.column("has_flaw")
        self._usable = [number for number in self._by_key if not has_flaw[number]]
        self._known: dict[int, list[int]] = {}

    def families(self, numbers: Iterable[int], batch: int) -> Iterator[RelatedRows]:
        waiting = iter(numbers)
        while some := list(islice(waiting, batch)):
            conversations = self._conversations_of(number for number in some if number not in self._known)
            members = [member for conversation in conversations for member in conversation]
            similar = self._near_duplicates.of(members) if members else {}
            for conversation in conversations:
                twins = (twin for one in conversation for twin in [*self._repeats(one), *similar[one]])
                rows = [row for other in self._conversations_of(twins) for row in other]
                rows += [row for member in conversation for row in self._conversations.quoting(member)]
                distinct = list(dict.fromkeys(rows))
                self._known |= dict.fromkeys(conversation, distinct)
            yield from (RelatedRows(one, self._conversations.members(one), self._known[one]) for one in some)
            batch *= 2

    def as_case(self, example: Example) -> Example | None:
        return self._conversations.as_case(example)

    def _conversations_of(self, numbers: Iterable[int]) -> list[list[int]]:
        """Each once."""
        return list({id(members): members for members in map(self._conversations.members, numbers)}.values())

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._examples, self._usable)

    @cached_property
    def _near_duplicates(self) -> NearDuplicates:
        return NearDuplicates(self._examples, self._usable, self._conversations.are_linked)


def clusters(relatives: Relatives, cases: Sequence[Example]) -> dict[int, str]:
    """For each case's number, a name that it shares with the cases that are related to it, also through others."""
    leader = {case.number: case for case in cases}

    def leader_of(number: int) -> Example:
        while leader[number].number != number:
            leader[number] = leader[leader[number].number]
            number = leader[number].number
        return leader[number]

    for family in relatives.families([case.number for case in cases], len(cases)):
        for row in family.rows:
            if row in leader:
                pair = leader_of(family.number), leader_of(row)
                first, second = sorted(pair, key=lambda one: (one.key, one.number))
                leader[second.number] = first
    return {case.number: leader_of(case.number).key for case in cases}
