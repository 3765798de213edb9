"""Finds the rows whose answers were rated down, and tells a rating from a class label.

See docs/reference/datasets.md.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.data.formats.columns import Columns, rejected_column

# Kinds of column, by how surely they rate the answer.
VERDICTS = ("kto_tag", "kto_label", "thumbs", "thumbs_up", "thumbs_down", "desirable", "undesirable")
FEEDBACK = (
    *("rating", "feedback", "vote", "correct", "correctness", "helpful", "good", "bad"),
    *("liked", "disliked", "upvoted", "downvoted", "chosen", "preferred", "reaction"),
)
LABELS = ("label", "score", "reward", "quality", "accepted", "approved", "rejected", "status")
_INVERTED = ("thumbs_down", "undesirable", "bad", "disliked", "downvoted", "rejected")
_CONTAINERS = ("metadata", "meta", "annotation", "feedback")
# What stands around the kind in a header, as in `user_rating` or `Was this answer helpful? (Y/N)`.
_HEADER_TRIMMINGS = re.compile(
    r"^(user)?(human)?((is|was)(this|it|the)?(answer|reply|response)?)?|[?:]?(\(.*\))?[?:]?$"
)
_KINDS = {kind.replace("_", ""): kind for kind in (*VERDICTS, *FEEDBACK, *LABELS, *_CONTAINERS)}

_THUMBS_DOWN = ("thumbs_down", "thumb_down", "thumbsdown", "downvote", "downvoted", "dislike", "disliked", "👎")
# Whether a value says "good" or "bad".
_POLARITY = {
    **dict.fromkeys((*_THUMBS_DOWN, "0", "-1", "false", "no", "bad", "down", "negative", "rejected"), False),
    **dict.fromkeys(("n", "reject", "incorrect", "wrong", "unhelpful", "not_helpful", "undesirable"), False),
    **dict.fromkeys(("thumbs_up", "thumb_up", "thumbsup", "upvote", "upvoted", "like", "liked", "👍"), True),
    **dict.fromkeys(("1", "true", "yes", "good", "up", "positive", "accepted", "approved", "chosen"), True),
    **dict.fromkeys(("y", "accept", "correct", "right", "helpful", "desirable"), True),
}
_EMOJI_MODIFIERS = re.compile(
    "[\U0001f3fb-\U0001f3ff\ufe0f]"
)  # Skin tones, and the selector of an emoji's colour form.
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?")
_ACCOUNTANTS_MINUS = re.compile(r"^\(([\d.]+)\)$|^([\d.]+)-$")

Table = Iterable[tuple[dict[str, Any], Columns]]
_GENERATED = ("output", "completion", "response", "reply", "generation", "prediction", "model_output", "model_answer")
_TRUE_ANSWERS = ("chosen", "preferred", "ground_truth", "reference", "gold", "correct", "expected", "ideal")
_CLASS_WORDS = ("negative", "no", "n", "down")
_MAX_CLASSES = 2000


class RatingCell(NamedTuple):
    """A cell that may be a rating."""

    column: str
    kind: str
    value: str
    """As `spelling` gives it."""

    @property
    def is_bad(self) -> bool:
        if self.kind in _INVERTED:
            return self.value in ("true", "yes", "y", "1")
        if self.kind == "status":  # More often an order's or a ticket's.
            return self.value == "rejected"
        if self.kind == "rating" and is_number(self.value):
            return float(self.value) <= 0
        return _POLARITY.get(self.value) is False

    @property
    def is_good(self) -> bool:
        if self.kind in _INVERTED:
            return self.value in ("false", "no", "n", "0")
        return _POLARITY.get(self.value) is True

    @property
    def is_verdict(self) -> bool:
        """Whether it cannot be anything but a rating."""
        return self.kind in VERDICTS or self.value in _THUMBS_DOWN


def rating_cells(fields: dict[str, Any], names: tuple[str, ...]) -> Iterator[RatingCell]:
    """The cells that may be ratings, among the columns `names` and inside those that hold metadata."""
    for name, kind in _kinds(names):
        cell = fields.get(name)
        if isinstance(cell, list) and kind in _CONTAINERS:  # As tracing tools export their feedback.
            cell = next((one for one in cell if isinstance(one, dict)), None)
        if isinstance(cell, dict) and kind in _CONTAINERS:
            for rating in rating_cells(cell, tuple(cell)):
                yield rating._replace(column=f"{name}.{rating.column}")
            cell = cell.get("value", cell.get("type"))
        if kind in (*VERDICTS, *FEEDBACK, *LABELS) and not isinstance(cell, dict | list) and cell not in (None, ""):
            yield RatingCell(name, kind, spelling(cell))


def is_rated_down(message: dict[str, Any]) -> bool:
    """Whether a logged message carries a bad rating of its own. A 0 there often means no vote."""
    return any(
        rating.is_bad and (rating.value != "0" or rating.is_verdict or rating.kind == "label")
        for rating in rating_cells(message, tuple(message))
    )


def certain_rejection(fields: dict[str, Any], names: tuple[str, ...]) -> "Rejection | None":
    """By a mark that cannot be a class. Without an answer to compare it with, no other mark can be told from one."""
    marks = (rating for rating in rating_cells(fields, names) if rating.is_bad and rating.is_verdict)
    return next((Rejection(rating.column) for rating in marks), None)


def spelling(cell: Any) -> str:
    """One spelling for JSON and spreadsheets: `false` and `FALSE`, `0` and `0.0`, `thumbs_down` and `Thumbs Down`."""
    return _spelling(str(cell)[:40])


@lru_cache(maxsize=256)
def _spelling(written: str) -> str:
    text = unicodedata.normalize("NFKC", written).casefold().replace("\u2212", "-")
    text = _EMOJI_MODIFIERS.sub("", text).strip().rstrip(".!")
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", text)
    if is_number(text):
        return f"{float(text):zg}"
    return text.replace(" ", "_").replace("-", "_")


def is_number(value: str) -> bool:
    """Whether the text is a decimal number."""
    return bool(_NUMBER.fullmatch(value))


@lru_cache(maxsize=256)
def _kinds(names: tuple[str, ...]) -> list[tuple[str, str]]:
    kinds = []
    for name in names:
        bare = _HEADER_TRIMMINGS.sub("", spelling(name).replace("_", ""))
        if bare in _KINDS:
            kinds.append((name, _KINDS[bare]))
        elif bare.removesuffix("score").removesuffix("value").removesuffix("type") in ("feedback", "thumbs", "rating"):
            kinds.append((name, "feedback"))
    return kinds


class Rejection(NamedTuple):
    """The column that marks a row's answer as a bad one."""

    column: str
    is_certain: bool = True
    """False where the column may just as well hold a class."""

    @property
    def reason(self) -> str:
        return f"a rejected answer (by `{self.column}`)"

    def require_certain(self) -> None:
        if not self.is_certain:
            raise InputError(
                f"`{self.column}` may mark this answer as a bad one, or may be a class; rename the column: "
                "to `kto_tag` to drop such rows, or to `class` to train on them"
            )


class RejectedError(InputError):
    """The row is dropped for its answer."""


class Ratings:
    """Says which rows are rated down. `table` gives every row, and is read once if one needs the others' context."""

    def __init__(self, table: Callable[[], Table]) -> None:
        self._table = table

    def rejection(self, fields: dict[str, Any], columns: Columns, answer_is_logged: bool = False) -> Rejection | None:
        """`answer_is_logged` says that the output column is only a reference, beside a whole conversation."""
        worse = rejected_column(fields)
        if worse and worse in (columns.input, columns.output):
            return Rejection(worse)
        doubtful = None
        for rating in rating_cells(fields, columns.unused):
            if not rating.is_bad or (not answer_is_logged and rates_another_column(columns)):
                continue
            rejects = rating.is_verdict or self._summaries[rating.column].rejects(rating, columns)
            if rejects:
                return Rejection(rating.column)
            if rejects is None:
                doubtful = Rejection(rating.column, is_certain=False)
        return doubtful

    def scale(self, fields: dict[str, Any], columns: Columns) -> str | None:
        """A column that rates the answer on a scale. Where bad ends on that is for its author to say."""
        for column, kind, value in rating_cells(fields, columns.unused):
            is_grade = kind in ("rating", "feedback", "score", "reward") and is_number(value)
            if is_grade and (value not in _POLARITY or self._summaries[column].has_other_numbers):
                return column
        return None

    @cached_property
    def _summaries(self) -> dict[str, "_ColumnSummary"]:
        summaries: dict[str, _ColumnSummary] = defaultdict(_ColumnSummary)
        for fields, columns in self._table():
            answer = _answer(fields, columns)
            if answer is None or fields[columns.input] == "":  # Such as a row of sums or units.
                continue
            for rating in rating_cells(fields, columns.unused):
                summaries[rating.column].add(rating.value, answer)
        return summaries


@dataclass
class _ColumnSummary:
    """What one column holds throughout the data, and how that goes with the answers."""

    rows: int = 0
    values: set[str] = field(default_factory=set)
    answers: dict[int, set[str]] = field(default_factory=dict)
    """The values that stand beside each answer, by its hash."""
    echoes: bool = True
    """Whether each answer says the same as the value beside it, as `no` does beside 0."""

    def add(self, value: str, answer: str) -> None:
        if len(self.values) <= _MAX_CLASSES:
            self.values.add(value)
        self.rows += 1
        self.echoes = self.echoes and _POLARITY.get(spelling(answer)) == _POLARITY.get(value)
        if len(self.answers) <= _MAX_CLASSES and value in self.values:
            self.answers.setdefault(hash(answer), set()).add(value)

    def rejects(self, rating: RatingCell, columns: Columns) -> bool | None:
        """Whether a value that reads as "bad" is a verdict on the answer. None where there is no telling."""
        if self._is_no_verdict(rating):
            return False
        if rating.kind in FEEDBACK:
            return columns.has_usual_output or columns.is_conversation or not self._names_answers
        may_be_class = is_number(rating.value) or rating.value in _CLASS_WORDS
        if columns.is_chat:
            is_doubtful = rating.value in _CLASS_WORDS or (may_be_class and self._names_answers)
        elif not columns.has_usual_output:
            if self._has_classes or self._names_answers:
                return False
            is_doubtful = may_be_class
        elif self._names_answers:
            return False if may_be_class else None
        else:
            is_doubtful = rating.value in _CLASS_WORDS or (may_be_class and self._has_classes and self._cuts_across)
        return None if is_doubtful else True

    def _is_no_verdict(self, rating: RatingCell) -> bool:
        if self.echoes and len(self.values) > 1:
            return True
        if rating.value == "0" and rating.kind != "label" and "-1" in self.values:
            return True  # Between -1 and 1, it is no vote.
        if rating.kind in LABELS and rating.value in _CLASS_WORDS:
            return bool(self._other_values)
        is_on_a_scale = rating.value == "0" or (rating.kind in LABELS and is_number(rating.value))
        return is_on_a_scale and self.has_other_numbers

    @cached_property
    def _other_values(self) -> list[str]:
        """Those that say neither "good" nor "bad"."""
        return [value for value in self.values if value not in _POLARITY]

    @cached_property
    def has_other_numbers(self) -> bool:
        return any(map(is_number, self._other_values))

    @cached_property
    def _has_classes(self) -> bool:
        return 1 < len(self.answers) <= min(self.rows // 2, _MAX_CLASSES)

    @cached_property
    def _cuts_across(self) -> bool:
        return any(len(values) > 1 for values in self.answers.values())

    @cached_property
    def _names_answers(self) -> bool:
        """Whether values and answers go one to one, as a class's number and its name do."""
        if self._cuts_across or not 1 < len(self.answers) < self.rows:
            return False
        return len(set().union(*self.answers.values())) == len(self.answers)


def rates_another_column(columns: Columns) -> bool:
    """A rating is of what a model said, so not of a correction or a ground truth beside that."""
    output = (columns.output or "").rpartition(".")[2].casefold()
    if not output or output in _GENERATED:
        return False
    return output.startswith(_TRUE_ANSWERS) or any(name.casefold() in _GENERATED for name in columns.unused)


def _answer(fields: dict[str, Any], columns: Columns) -> str | None:
    answer = fields[columns.output or columns.input] if columns.output or columns.is_conversation else None
    if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
        answer = answer[-1].get("content", answer[-1].get("value")) or answer[-1]
    return None if answer is None else str(answer) or None
