"""Finds the rows that are parts of one conversation, as the requests in a log are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from flash.core.messages import Message, answer_of, briefly
from flash.envs.task import Example

# An answer of fewer characters may well be given in two conversations.
TELLING_ANSWER = 40
# Rows that quote each other, as few-shot prompts do, are no conversation, though all may be linked.
MOST_SHARE, MOST_ROWS = 0.5, 50
# So many rows may go on from one exchange, as edits and retries do, before it counts as a stock phrase.
MOST_BRANCHES = 20

Link = tuple[str | None, str | None]
"""A user's turn and the assistant's reply, or one of them alone."""


class Conversations:
    """Two rows are linked if they share an exchange, and one of them has a history."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._rows_with: dict[Link, list[Example]] = defaultdict(list)
        self._links: dict[int, list[Link]] = defaultdict(list)
        self._stock: set[Link] = set()
        self._members: dict[int, list[Example]] = {}
        self._quoting: set[int] = set()
        self._most = max(MOST_SHARE * len(examples), MOST_ROWS)
        if in_histories := {link for example in examples for link in _history_links(example)}:
            self._link(examples, in_histories)

    def members(self, example: Example) -> list[Example]:
        """The rows of its conversation, itself among them."""
        if example.number not in self._members:
            found = self._reachable(example)
            is_conversation = len(found) <= self._most
            self._members |= {one.number: found if is_conversation else [one] for one in found}
            if not is_conversation:
                self._quoting.update(one.number for one in found)
        return self._members[example.number]

    def are_linked(self, one: Example, other: Example) -> bool:
        return self.members(one) is self.members(other)

    def quoting(self, example: Example) -> list[Example]:
        """The rows outside its conversation that share an exchange with it."""
        links = self._links[example.number] if example.number in self._quoting else ()
        return [other for link in links for other in self._rows_with[link]]

    def as_case(self, example: Example) -> Example | None:
        """Stock exchanges, such as greetings, are trained in other conversations, so no case is scored on them."""
        if not self._stock:
            return example
        if self._stock.intersection(_last_links(example)):
            return None
        prompt = list(example.prompt)
        for place, exchange in _exchanges(example.prompt):
            if exchange in self._stock:
                prompt[place] = prompt[place] | {"weight": 0}
        return replace(example, prompt=prompt) if example.earlier_turns else example

    def _link(self, examples: Sequence[Example], in_histories: set[Link]) -> None:
        endings = {link for example in examples for link in _last_links(example)}
        later = (example for example in examples if any(_exchanges(example.prompt)))
        shared = {link for link in in_histories if None not in link or link in endings}
        shared |= {link for example in later for link in _last_links(example) if None not in link}
        for example in examples:
            for link in {*_history_links(example), *_last_links(example)} & shared:
                self._rows_with[link].append(example)
        turns = {one.number: sum(message["role"] == "assistant" for message in one.prompt) + 1 for one in examples}
        for link, rows in self._rows_with.items():
            # A conversation's log has about a request for each turn, so no more can hold one of its exchanges.
            most = max(2 * max(turns[row.number] for row in rows), MOST_BRANCHES)
            if len(rows) > most and len({row.key for row in rows}) > most:
                if link in in_histories:  # Otherwise it is a closing question, whose answer the history decides.
                    self._stock.add(link)
                continue
            for row in rows:
                self._links[row.number].append(link)

    def _reachable(self, start: Example) -> list[Example]:
        found = {start.number: start}
        followed: set[Link] = set()
        waiting = [start]
        while waiting:
            for link in set(self._links.get(waiting.pop().number, ())) - followed:
                followed.add(link)
                fresh = [row for row in self._rows_with[link] if row.number not in found]
                found |= {row.number: row for row in fresh}
                waiting += fresh
        return list(found.values())


def _history_links(example: Example) -> Iterator[Link]:
    for _, (asked, answered) in _exchanges(example.prompt):
        yield asked, answered
        yield asked, None
        if answered and len(answered) >= TELLING_ANSWER:
            yield None, answered


def _last_links(example: Example) -> Iterator[Link]:
    """How the row's own turn would look in a later request. There, retrieved text may be gone from the question."""
    if not example.prompt:
        return
    asked = _text(example.prompt[-1])
    if not example.answer:
        yield asked, None
        return
    answered = _text(example.answer[0])
    yield asked, answered
    if len(answered) >= TELLING_ANSWER:
        yield None, answered


def _exchanges(messages: Sequence[Message]) -> Iterator[tuple[int, Link]]:
    """Each of the assistant's turns, by its place, with the message that it answers."""
    for place, (asked, answered) in enumerate(pairwise(messages), 1):
        if answered["role"] == "assistant":
            yield place, (_text(asked), _text(answered))


def _text(message: Message) -> str:
    return " ".join(answer_of(briefly(message)).casefold().split())
