"""Finds the rows, by their examples' numbers, that would leak a held-out case if they were trained on."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy

from flash.core.messages import Message, answer_of, with_image_labels
from flash.data.splits.near_duplicates import NearDuplicates
from flash.data.tables.examples import ExampleTable
from flash.data.task import Example

# An answer of fewer characters may well be given in two conversations.
TELLING_ANSWER = 40
# Rows that quote each other, as few-shot prompts do, are no conversation, though all may be linked.
MAX_SHARE = 0.5
MAX_ROWS = 50
# So many rows may go on from one exchange, as edits and retries do, before it counts as a stock phrase.
MAX_BRANCHES = 20

Link = int
"""The hash of a user's turn and the assistant's reply, or of one of them alone. The first kind is even."""


class RelatedRows(NamedTuple):
    """A row, and the rows that are related to it."""

    number: int
    conversation: list[int]
    """The rows that can be cases together with it, itself among them."""
    rows: list[int]
    """Those, with their repeats and near-duplicates."""


class DuplicateIndex:
    """Relates only rows with the same input."""

    def __init__(self, examples: ExampleTable, among: Iterable[int]) -> None:
        self._key_of = examples.keys.__getitem__
        self._by_key = sorted(among, key=self._key_of)

    def groups(self, numbers: Iterable[int], batch: int) -> Iterator[RelatedRows]:
        """Each of these rows with its related rows, in order. `batch` is about how many will be asked for."""
        return (RelatedRows(number, [number], self._repeats(number)) for number in numbers)

    def as_case(self, example: Example) -> Example | None:
        """The example as it is scored, or None if it cannot be."""
        return example

    def _repeats(self, number: int) -> list[int]:
        key = self._key_of(number)
        start = bisect_left(self._by_key, key, key=self._key_of)
        return self._by_key[start : bisect_right(self._by_key, key, key=self._key_of)]


class Conversations:
    """Finds the rows that are parts of one conversation: they share an exchange, and one of them has a history."""

    def __init__(self, examples: ExampleTable, numbers: Sequence[int]) -> None:
        """`numbers` are the rows to look at, in an order that their content decides."""
        self._rows_with: dict[Link, list[int]] = {}
        self._links: dict[int, list[Link]] = defaultdict(list)
        self._stock: set[Link] = set()
        self._members: dict[int, list[int]] = {}
        self._quoting: set[int] = set()
        self._most = max(MAX_SHARE * len(numbers), MAX_ROWS)
        if examples.first_with("has_history"):
            self._link(examples, numbers)

    def members(self, number: int) -> list[int]:
        """The rows of its conversation, itself among them."""
        if number not in self._members:
            found = self._reachable(number)
            is_conversation = len(found) <= self._most
            self._members |= {one: found if is_conversation else [one] for one in found}
            if not is_conversation:
                self._quoting.update(found)
        return self._members[number]

    def are_linked(self, one: int, other: int) -> bool:
        """Whether they are parts of one conversation."""
        return self.members(one) is self.members(other)

    def quoting(self, number: int) -> list[int]:
        """The rows outside its conversation that share an exchange with it."""
        links = self._links[number] if number in self._quoting else ()
        return [other for link in links for other in self._rows_with[link]]

    def as_case(self, example: Example) -> Example | None:
        """Stock exchanges, such as greetings, are trained in other conversations, so no case rests on them."""
        if not self._stock:
            return example
        prompt = list(example.prompt)
        for index, asked, answered in _exchanges(example.prompt):
            if _both(asked, answered) in self._stock:
                prompt[index] = prompt[index] | {"weight": 0}
        earlier = prompt[len(prompt) - example.earlier_turns :]
        has_own_turn = any(turn["role"] == "assistant" and turn.get("weight") != 0 for turn in earlier)
        if not has_own_turn and self._stock.intersection(_last_links(example)):
            return None
        return replace(example, prompt=prompt) if example.earlier_turns else example

    def _link(self, examples: ExampleTable, numbers: Sequence[int]) -> None:
        table = _LinkTable(examples, numbers)
        for link, rows in table.shared_links():
            self._rows_with[link] = rows
            # A conversation's log has about a request for each turn, so no more can hold one of its exchanges.
            most = max(2 * max(table.turns[row] for row in rows), MAX_BRANCHES)
            if len(rows) > most and len({examples.keys[row] for row in rows}) > most:
                if table.is_in_a_history(link):  # Otherwise it is a closing question, which the history decides.
                    self._stock.add(link)
                continue
            for row in rows:
                self._links[row].append(link)

    def _reachable(self, start: int) -> list[int]:
        found = {start: None}
        followed: set[Link] = set()
        waiting = [start]
        while waiting:
            for link in self._links.get(waiting.pop(), ()):
                if link not in followed:
                    followed.add(link)
                    fresh = [row for row in self._rows_with[link] if row not in found]
                    found |= dict.fromkeys(fresh)
                    waiting += fresh
        return list(found)


class LeakageIndex(DuplicateIndex):
    """Also relates the rows of one conversation, and near-duplicates with the same answer."""

    def __init__(self, examples: ExampleTable, with_all_answers: bool = False) -> None:
        """`with_all_answers` is for cases that are made of several rows with one input: each has near-duplicates."""
        super().__init__(examples, range(len(examples)))
        self._with_all_answers = with_all_answers
        self._examples = examples
        is_dropped = examples.column("is_dropped")
        self._usable = [number for number in self._by_key if not is_dropped[number]]
        self._known: dict[int, list[int]] = {}

    def groups(self, numbers: Iterable[int], batch: int) -> Iterator[RelatedRows]:
        waiting = iter(numbers)
        while some := list(islice(waiting, batch)):
            conversations = self._conversations_of(number for number in some if number not in self._known)
            similar = self._similar([member for conversation in conversations for member in conversation])
            for conversation in conversations:
                duplicates = (duplicate for one in conversation for duplicate in [*self._repeats(one), *similar[one]])
                rows = [row for other in self._conversations_of(duplicates) for row in other]
                rows += [row for member in conversation for row in self._conversations.quoting(member)]
                distinct = list(dict.fromkeys(rows))
                self._known |= dict.fromkeys(conversation, distinct)
            yield from (RelatedRows(one, self._conversations.members(one), self._known[one]) for one in some)
            batch *= 2

    def as_case(self, example: Example) -> Example | None:
        return self._conversations.as_case(example)

    def _similar(self, numbers: list[int]) -> dict[int, list[int]]:
        """The near-duplicates of each of these rows."""
        own = {number: self._repeats(number) if self._with_all_answers else [number] for number in numbers}
        found = self._near_duplicates.of({row for rows in own.values() for row in rows}) if own else {}
        return {number: [other for row in rows for other in found[row]] for number, rows in own.items()}

    def _conversations_of(self, numbers: Iterable[int]) -> list[list[int]]:
        """The distinct conversations that these rows are parts of."""
        return list({id(members): members for members in map(self._conversations.members, numbers)}.values())

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._examples, self._usable)

    @cached_property
    def _near_duplicates(self) -> NearDuplicates:
        return NearDuplicates(self._examples, self._usable, self._conversations.are_linked)


def clusters(leakage: LeakageIndex, cases: Sequence[Example]) -> dict[int, str]:
    """For each case's number, a name that it shares with the cases that are related to it, also through others."""
    leader = {case.number: case for case in cases}

    def leader_of(number: int) -> Example:
        while leader[number].number != number:
            leader[number] = leader[leader[number].number]
            number = leader[number].number
        return leader[number]

    for group in leakage.groups([case.number for case in cases], len(cases)):
        for row in group.rows:
            if row in leader:
                pair = leader_of(group.number), leader_of(row)
                first, second = sorted(pair, key=lambda one: (one.key, one.number))
                leader[second.number] = first
    return {case.number: leader_of(case.number).key for case in cases}


class _LinkTable:
    """Every row's links, in arrays."""

    def __init__(self, examples: ExampleTable, numbers: Sequence[int]) -> None:
        self._numbers = numbers
        self.turns = [1] * len(examples)
        links = array("q")
        rows = array("q")
        in_histories = array("q")
        endings = array("q")
        later_endings = array("q")
        for example in examples.at(sorted(numbers)):
            own = _last_links(example)
            endings.extend(own)
            if len(example.prompt) > 1:
                self.turns[example.number] += sum(message["role"] == "assistant" for message in example.prompt)
                if history := _history_links(example):
                    in_histories.extend(history)
                    later_endings.extend(own)
                    own = list(dict.fromkeys(history + own))
            links.extend(own)
            rows.extend([example.number] * len(own))
        self._links = numpy.asarray(links)
        self._rows = numpy.asarray(rows)
        self._in_histories = numpy.sort(in_histories)
        self._endings = numpy.asarray(endings)
        self._later_endings = numpy.asarray(later_endings)

    def is_in_a_history(self, link: Link) -> bool:
        index = self._in_histories.searchsorted(link)
        return link in self._in_histories[index : index + 1]

    def shared_links(self) -> list[tuple[Link, list[int]]]:
        """Those that tie several rows together, each with its rows, and both in the order of the rows."""
        ordered = numpy.sort(self._links)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        is_pair = repeated % 2 == 0
        in_history = numpy.isin(repeated, self._in_histories)
        ties = in_history & (is_pair | numpy.isin(repeated, self._endings))
        ties |= is_pair & numpy.isin(repeated, self._later_endings)
        kept = numpy.flatnonzero(numpy.isin(self._links, repeated[ties]))

        rank = numpy.zeros(len(self.turns), int)
        rank[self._numbers] = numpy.arange(len(self._numbers))
        kept = kept[rank[self._rows[kept]].argsort(kind="stable")]
        rows_with: dict[Link, list[int]] = defaultdict(list)
        for link, row in zip(self._links[kept].tolist(), self._rows[kept].tolist(), strict=True):
            rows_with[link].append(row)
        return list(rows_with.items())


def _history_links(example: Example) -> list[Link]:
    links: list[Link] = []
    for _, asked, answered in _exchanges(example.prompt):
        links += _both(asked, answered), _alone(asked, None)
        if len(answered) >= TELLING_ANSWER:
            links.append(_alone(None, answered))
    return links


def _last_links(example: Example) -> list[Link]:
    """How the row's own turn would look in a later request. There, retrieved text may be gone from the question."""
    if not example.prompt:
        return []
    asked = _text(example.prompt[-1])
    if not example.answer:
        return [_alone(asked, None)]
    answered = _text(example.answer[0])
    if len(answered) >= TELLING_ANSWER:
        return [_both(asked, answered), _alone(None, answered)]
    return [_both(asked, answered)]


def _both(asked: str, answered: str) -> Link:
    return hash((asked, answered)) & ~1


def _alone(asked: str | None, answered: str | None) -> Link:
    return hash((asked, answered)) | 1


def _exchanges(messages: Sequence[Message]) -> list[tuple[int, str, str]]:
    """Each of the assistant's turns: its index, the text of the message that it answers, and its own."""
    indices = [index for index in range(1, len(messages)) if messages[index]["role"] == "assistant"]
    return [(index, _text(messages[index - 1]), _text(messages[index])) for index in indices]


def _text(message: Message) -> str:
    text = message["content"] if len(message) == 2 else answer_of(with_image_labels(message))
    return " ".join(text.casefold().split())
