"""Finds a rejected answer where it comes again without its mark, as a log's next request repeats it for history."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.core.images import ImageData
from flash.core.messages import Message, answer_of
from flash.data.formats.columns import Columns
from flash.data.formats.conversations import Conversation, parsed_messages, to_conversation
from flash.data.formats.images import UNREAD
from flash.data.formats.messages import marked_messages, reject_response, says_something
from flash.data.formats.rating_cells import is_rated_down, is_unvoted, may_rate
from flash.data.formats.ratings import Ratings, Rejection, Table


class _Rejected(NamedTuple):
    """By a hash, the column that has the mark."""

    turns: dict[int, str]
    """Of an answer and the user's message before it. No more, since a log may cut its history or date its prompt."""
    rows: dict[int, str]
    """Of all that a row has for training."""


class Repeats:
    """`table` gives every row. It is read once, and only if a row has history or an empty mark."""

    def __init__(self, table: Callable[[], Table], ratings: Ratings) -> None:
        self._table = table
        self._ratings = ratings

    def mask_history(self, chat: Conversation) -> Rejection | None:
        """Give weight 0 to the rejected answers that other messages follow. A Rejection if the last turn is one."""
        if len(chat.answer) < 2 or not self._rejected.turns:
            return None
        last_turn = chat.last_turn
        messages = chat.prompt + chat.answer[:-1]
        rejection = None
        for at, key in _turn_keys(messages):
            if column := self._rejected.turns.get(key):
                reject_response(messages, at)
                if at - len(chat.prompt) == last_turn:
                    rejection = Rejection(column)
        return rejection

    def of_row(self, fields: dict[str, Any], columns: Columns) -> Rejection | None:
        """For a row that is logged twice: before the vote, and with it."""
        if not is_unvoted(fields, columns.unused) or not self._rejected.rows:
            return None
        column = self._rejected.rows.get(_row_key(fields, columns))
        return Rejection(column) if column else None

    @cached_property
    def _rejected(self) -> _Rejected:
        found = _Rejected({}, {})
        for fields, columns in self._table():
            if may_rate(fields, columns.unused) or _may_rate_a_message(fields[columns.input]):
                with suppress(InputError):  # It is reported when its turn comes.
                    self._add(found, fields, columns)
        return found

    def _add(self, found: _Rejected, fields: dict[str, Any], columns: Columns) -> None:
        for key in _rated_down_turns(fields[columns.input]):
            found.turns[key] = columns.input
        is_logged = columns.is_conversation and _ends_with_assistant(fields[columns.input], columns)
        rejection = self._ratings.rejection(fields, columns, is_logged)
        if not rejection or rejection.doubt:
            return
        found.rows[_row_key(fields, columns)] = rejection.column
        chat = to_conversation(fields, columns, _unread)
        if chat.last_turn is not None:
            *_, (_, last_key) = _turn_keys(chat.prompt + chat.answer)
            found.turns[last_key] = rejection.column


def _may_rate_a_message(cell: Any) -> bool:
    """A quick look: most messages have only a role and a content."""
    if not isinstance(cell, list):
        return True
    return any(isinstance(message, dict) and len(message) > 2 for message in cell)


def _ends_with_assistant(cell: Any, columns: Columns) -> bool:
    """Whether a conversation has its own answer, so that the output column is only a reference."""
    if not columns.output:
        return False
    return any(map(says_something, marked_messages(parsed_messages(cell)[-1:], _unread)))


def _rated_down_turns(cell: Any) -> Iterator[int]:
    """The keys of the messages that carry a bad mark of their own. A weight of 0 is none: it holds for its row."""
    given = parsed_messages(cell)
    marked = {at for at, message in enumerate(given) if is_rated_down(message)}
    if marked:
        cleaned = [marked_messages([message], _unread)[0] for message in given]
        yield from (key for at, key in _turn_keys(cleaned) if at in marked)


def _turn_keys(messages: Sequence[Message]) -> Iterator[tuple[int, int]]:
    """Each of the assistant's turns, by its index. History leaves reasoning out, so the key does too."""
    asked = ""
    for at, message in enumerate(messages):
        if message["role"] == "user":
            asked = message["content"].strip()
        elif says_something(message):
            yield at, hash((asked, answer_of(message).rpartition("</think>")[2].strip()))


def _row_key(fields: dict[str, Any], columns: Columns) -> int:
    names = (columns.input, columns.output or "", *columns.context, *columns.extras.values())
    return hash(repr([fields.get(name) for name in names]))


def _unread(_: Any) -> ImageData:
    return UNREAD
