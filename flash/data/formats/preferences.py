"""Reads preference data: a pair of answers to one prompt, or one answer with a mark. See docs/guides/preferences.md."""

from collections import defaultdict
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.core.messages import Message, Tool
from flash.data.formats.columns import ColumnFinder, NoColumnError, pair_columns
from flash.data.formats.conversations import Conversation, parsed_messages, to_conversation
from flash.data.formats.images import ImageLoader
from flash.data.formats.messages import says_something
from flash.data.formats.rating_cells import FEEDBACK, LABELS, VERDICTS, RatingCell, is_number, rating_cells
from flash.data.formats.ratings import Table

IDENTICAL = "the chosen and the rejected answer are identical"
OTHER_PROMPTS = "the chosen and the rejected answer have different prompts"
SEVERAL_TURNS = "an answer of several turns, where only one can be compared"
# Whatever else a table holds, a column of these kinds is the mark.
_OWN_KINDS = ("kto_tag", "kto_label")


class PreferenceRow(NamedTuple):
    """A prompt with a good answer, a bad one, or both. Each is one turn of the assistant's."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: list[Tool]


class UnusableError(InputError):
    """The row is dropped for this reason."""


class PairReader:
    """Reads pairs as TRL, OpenAI and LLaMA-Factory write them."""

    def __init__(self, input: str | None) -> None:
        self._input = input
        self._finders: dict[tuple[str | None, str], ColumnFinder] = {}

    def read(self, fields: dict[str, Any], load: ImageLoader) -> PreferenceRow:
        """Of a row that has a pair's two columns."""
        names = pair_columns(tuple(fields))
        assert names
        if any(fields[name] in (None, "", []) for name in names):
            raise UnusableError("an empty answer")
        fields = _without_request(fields)
        chosen, rejected = (self._side(fields, name, load) for name in names)
        if chosen.prompt != rejected.prompt:
            is_a_branch = _first_answer_differs(chosen.prompt + chosen.chosen, rejected.prompt + rejected.chosen)
            raise UnusableError(SEVERAL_TURNS if is_a_branch else OTHER_PROMPTS)
        if chosen.chosen == rejected.chosen:
            raise UnusableError(IDENTICAL)
        return chosen._replace(rejected=rejected.chosen)

    def _side(self, fields: dict[str, Any], name: str, load: ImageLoader) -> PreferenceRow:
        if _is_whole_conversation(fields[name]):  # TRL's implicit prompt. A `prompt` column only repeats it.
            asked = [one for one in parsed_messages(fields.get("prompt")) if one.get("role") == "user"]
            if any(one not in parsed_messages(fields[name]) for one in asked):
                raise UnusableError(OTHER_PROMPTS)
            own: dict[str, Any] = {key: fields[key] for key in ("system", "tools", "image", "images") if key in fields}
            own["messages"] = fields[name]
            return last_turn_of(to_conversation(own, self._finder("messages", None).find(own), load))
        try:
            columns = self._finder(self._input, name).find(fields)
        except NoColumnError:
            raise InputError(
                "the pair has no prompt: give it a `prompt` column, name one with environment.input, "
                f"or write `{name}` as a list of messages that begins with the user's"
            ) from None
        chat = to_conversation(fields, columns, load)
        if chat.reference is not None:
            raise UnusableError("a prompt that ends with the assistant's turn")
        if len(chat.answer) > 1:
            raise UnusableError(SEVERAL_TURNS)
        return last_turn_of(chat)

    def _finder(self, input: str | None, output: str | None) -> ColumnFinder:
        key = input, output or ""
        if key not in self._finders:
            self._finders[key] = ColumnFinder(input, output)
        return self._finders[key]


def last_turn_of(chat: Conversation) -> PreferenceRow:
    """Only the assistant's last turn is judged. Those before it are a part of its prompt."""
    if not chat.answer or not says_something(chat.answer[-1]):
        raise UnusableError("an empty answer")
    *prompt, answer = (_without_weight(message) for message in chat.prompt + chat.answer)
    return PreferenceRow(prompt, [answer], [], chat.tools)


def _without_weight(message: Message) -> Message:
    """A weight of 0 keeps SFT from imitating a turn, and a bad answer may well have one."""
    return {key: value for key, value in message.items() if key != "weight"}


def _without_request(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's `input` is a whole request, with `messages` and `tools`."""
    request = fields.get("input")
    if not (isinstance(request, dict) and "messages" in request):
        return fields
    return fields | {"input": request["messages"]} | ({"tools": request["tools"]} if request.get("tools") else {})


def _is_whole_conversation(cell: Any) -> bool:
    messages = parsed_messages(cell)
    return any(message.get("role", message.get("from")) in ("user", "human") for message in messages)


def _first_answer_differs(one: list[Message], other: list[Message]) -> bool:
    """Whether two conversations part at a turn of the assistant's, and not in what it was asked."""
    parting = next(((a, b) for a, b in zip(one, other, strict=False) if a != b), ())
    return all(message["role"] == "assistant" for message in parting)


class Marks:
    """The one column of a table that says whether each answer is good or bad."""

    def __init__(self, table: Table) -> None:
        """Raises InputError unless there is exactly one."""
        cells: dict[str, set[RatingCell]] = defaultdict(set)
        for fields, columns in table:
            for cell in rating_cells(fields, columns.unused):
                cells[cell.column].add(cell)
        scales = [name for name, seen in cells.items() if any(_is_on_a_scale(cell) for cell in seen)]
        ranks = {
            name: _rank(next(iter(seen)))
            for name, seen in cells.items()
            if name not in scales and any(cell.is_good or cell.is_bad for cell in seen)
        }
        found = [name for name, rank in ranks.items() if rank == min(ranks.values())]
        if len(found) > 1:
            raise InputError(f"both `{found[0]}` and `{found[1]}` could be the mark; rename the right one to `kto_tag`")
        if not found:
            lack = (
                f"`{scales[0]}` is a scale, and Flash picks no threshold" if scales else "no column marks the answers"
            )
            raise InputError(
                f"{lack}; kto needs a column such as `label`, `kto_tag` or `thumbs`, with true and false, 1 and 0, "
                "or up and down"
            )
        self.column = found[0]
        self._zero_is_no_vote = any(cell.value == "-1" for cell in cells[self.column])

    def is_good(self, fields: dict[str, Any], names: tuple[str, ...]) -> bool:
        """Raises UnusableError for a row that nobody voted on."""
        cell = next((cell for cell in rating_cells(fields, names) if cell.column == self.column), None)
        if not cell or not (cell.is_good or cell.is_bad) or (self._zero_is_no_vote and cell.value == "0"):
            raise UnusableError(f"no mark of good or bad in `{self.column}`")
        return cell.is_good


def _is_on_a_scale(cell: RatingCell) -> bool:
    return is_number(cell.value) and cell.value not in ("-1", "0", "1")


def _rank(cell: RatingCell) -> int:
    """Lower for a column that is more surely about the answer."""
    kinds = (_OWN_KINDS, VERDICTS, (*FEEDBACK, "label"), LABELS)
    return next((rank for rank, some in enumerate(kinds) if cell.kind in some), len(kinds))
