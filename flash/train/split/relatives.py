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
        self._known: dict[int, list[Example]] = {}

    def families(self, examples: Iterable[Example], batch: int) -> Iterator[Family]:
        waiting = iter(examples)
        while some := list(islice(waiting, batch)):
            conversations = self._conversations_of(example for example in some if example.number not in self._known)
            members = [member for conversation in conversations for member in conversation]
            similar = self._near_duplicates.of(members) if members else {}
            for conversation in conversations:
                twins = (twin for one in conversation for twin in [*self._by_key[one.key], *similar[one.number]])
                rows = [row for other in self._conversations_of(twins) for row in other]
                rows += [row for member in conversation for row in self._conversations.quoting(member)]
                distinct = list({row.number: row for row in rows}.values())
                self._known |= dict.fromkeys((member.number for member in conversation), distinct)
            yield from (Family(one, self._conversations.members(one), self._known[one.number]) for one in some)
            batch *= 2

    def as_case(self, example: Example) -> Example | None:
        return self._conversations.as_case(example)

    def _conversations_of(self, examples: Iterable[Example]) -> list[list[Example]]:
        """Each once."""
        return list({id(members): members for members in map(self._conversations.members, examples)}.values())

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._usable)

    @cached_property
    def _near_duplicates(self) -> NearDuplicates:
        return NearDuplicates(self._usable, self._conversations.are_linked)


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
