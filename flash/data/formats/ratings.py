"""Finds the rows whose answers were rated down, and tells a rating from a class label.

See docs/reference/datasets.md.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.data.formats.columns import Columns, rejected_column
from flash.data.formats.rating_cells import (
    FEEDBACK,
    LABELS,
    NO_VOTE,
    OTHER,
    POLARITY,
    RatingCell,
    filled_cells,
    is_number,
    is_thumb,
    may_rate,
    rating_cells,
    spelling,
)

Table = Iterable[tuple[dict[str, Any], Columns]]
_GENERATED = ("output", "completion", "response", "reply", "generation", "prediction", "model_output", "model_answer")
_TRUE_ANSWERS = ("chosen", "preferred", "ground_truth", "reference", "gold", "correct", "expected", "ideal")
_CLASS_WORDS = ("negative", "no", "n", "down")
_MAX_CLASSES = 2000


class Rejection(NamedTuple):
    """The column that marks a row's answer as a bad one."""

    column: str
    doubt: str | None = None
    """Why there is no telling whether it does, and what to do about that."""

    @property
    def reason(self) -> str:
        return f"a rejected answer (by `{self.column}`)"

    def require_certain(self) -> None:
        if self.doubt:
            raise InputError(self.doubt)


def _may_be_a_class(rating: RatingCell) -> Rejection:
    doubt = (
        f"`{rating.column}` may mark this answer as a bad one, or may be a class; rename the column: "
        "to `kto_tag` to drop such rows, or to `class` to train on them"
    )
    return Rejection(rating.column, doubt)


def _unreadable(rating: RatingCell) -> Rejection:
    doubt = (
        f"`{rating.column}` rates the answers, but `{rating.value}` reads as neither good nor bad; "
        "write true or false there, or rename the column to `class` to train on every row"
    )
    return Rejection(rating.column, doubt)


def certain_rejection(fields: dict[str, Any], names: tuple[str, ...]) -> Rejection | None:
    """By a mark that cannot be a class. Without an answer to compare it with, no other mark can be told from one."""
    marks = (rating for rating in rating_cells(fields, names) if rating.is_bad and rating.is_verdict)
    return next((Rejection(rating.column) for rating in marks), None)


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
        if not may_rate(fields, columns.unused):
            return None
        doubtful = None
        for rating in self._cells(fields, columns):
            if not (rating.is_bad or rating.is_unreadable):
                continue
            if not answer_is_logged and rates_another_column(columns):
                continue
            if rating.is_unreadable:
                doubtful = _unreadable(rating)
                continue
            rejects = rating.is_verdict or self._summaries[rating.column].rejects(rating, columns)
            if rejects:
                return Rejection(rating.column)
            if rejects is None:
                doubtful = _may_be_a_class(rating)
        return doubtful

    def scale(self, fields: dict[str, Any], columns: Columns) -> str | None:
        """A column that rates the answer on a scale. Where bad ends on that is for its author to say."""
        if not may_rate(fields, columns.unused):
            return None
        for column, kind, value in rating_cells(fields, columns.unused):
            is_grade = kind in ("rating", "feedback", "score", "reward") and is_number(value)
            if is_grade and (value not in POLARITY or self._summaries[column].has_other_numbers):
                return column
        return None

    def _cells(self, fields: dict[str, Any], columns: Columns) -> Iterator[RatingCell]:
        for rating in rating_cells(fields, columns.unused):
            if rating.kind != OTHER or rating.column in self._columns_of_thumbs:
                yield rating

    @cached_property
    def _columns_of_thumbs(self) -> set[str]:
        """Most of their values are thumbs. The rest may be a shrug."""
        lead: Counter[str] = Counter()
        for fields, columns in self._table():
            for column, _, cell in filled_cells(fields, columns.unused):
                if is_thumb(cell):
                    lead[column] += 1
                elif spelling(cell) not in NO_VOTE:
                    lead[column] -= 1
        return {column for column, thumbs in lead.items() if thumbs > 0}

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
        self.echoes = self.echoes and POLARITY.get(spelling(answer)) == POLARITY.get(value)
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
        return [value for value in self.values if value not in POLARITY]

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
