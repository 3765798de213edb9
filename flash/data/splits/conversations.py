"""Finds the rows that are parts of one conversation, as the requests in a log are."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy

from flash.core.messages import Message, answer_of, briefly
from flash.data.tables.examples import ExampleTable
from flash.data.task import Example

# An answer of fewer characters may well be given in two conversations.
TELLING_ANSWER = 40
# Rows that quote each other, as few-shot prompts do, are no conversation, though all may be linked.
MOST_SHARE = 0.5
MOST_ROWS = 50
# So many rows may go on from one exchange, as edits and retries do, before it counts as a stock phrase.
MOST_BRANCHES = 20

Link = int
"""The hash of a user's turn and the assistant's reply, or of one of them alone. The first kind is even."""


class Conversations:
    """Two rows are linked if they share an exchange, and one of them has a history. Rows are named by their numbers."""

    def __init__(self, examples: ExampleTable, numbers: Sequence[int]) -> None:
        """`numbers` are the rows to look at, in an order that their content decides."""
        self._rows_with: dict[Link, list[int]] = {}
        self._links: dict[int, list[Link]] = defaultdict(list)
        self._stock: set[Link] = set()
        self._members: dict[int, list[int]] = {}
        self._quoting: set[int] = set()
        self._most = max(MOST_SHARE * len(numbers), MOST_ROWS)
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
        """Stock exchanges, such as greetings, are trained in other conversations, so no case is scored on them."""
        if not self._stock:
            return example
        if self._stock.intersection(_last_links(example)):
            return None
        prompt = list(example.prompt)
        for place, asked, answered in _exchanges(example.prompt):
            if _both(asked, answered) in self._stock:
                prompt[place] = prompt[place] | {"weight": 0}
        return replace(example, prompt=prompt) if example.earlier_turns else example

    def _link(self, examples: ExampleTable, numbers: Sequence[int]) -> None:
        survey = _Survey(examples, numbers)
        for link, rows in survey.shared_links():
            self._rows_with[link] = rows
            # A conversation's log has about a request for each turn, so no more can hold one of its exchanges.
            most = max(2 * max(survey.turns[row] for row in rows), MOST_BRANCHES)
            if len(rows) > most and len({examples.keys[row] for row in rows}) > most:
                if survey.is_in_a_history(link):  # Otherwise it is a closing question, which the history decides.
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


class _Survey:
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
        place = self._in_histories.searchsorted(link)
        return link in self._in_histories[place : place + 1]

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
    """Each of the assistant's turns: its place, the text of the message that it answers, and its own."""
    places = [place for place in range(1, len(messages)) if messages[place]["role"] == "assistant"]
    return [(place, _text(messages[place - 1]), _text(messages[place])) for place in places]


def _text(message: Message) -> str:
    text = message["content"] if len(message) == 2 else answer_of(briefly(message))
    return " ".join(text.casefold().split())
