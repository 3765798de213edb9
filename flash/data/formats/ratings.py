"""Finds the rows whose answers their author rejected, and tells a rating from a class. docs/rows.md has the rules."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from flash.core.errors import InputError
from flash.data.formats.columns import Columns, rejected_column
from flash.data.formats.feedback import FEEDBACK, LABELS, Mark, is_number, marks, polarity, spelling

Table = Iterable[tuple[dict[str, Any], Columns]]

_GENERATED = ("output", "completion", "response", "reply", "generation", "prediction", "model_output", "model_answer")
_TRUE_ANSWERS = ("chosen", "preferred", "ground_truth", "reference", "gold", "correct", "expected", "ideal")
_CLASS_WORDS = ("negative", "no", "down")
_MOST_CLASSES = 2000


class Rejection(NamedTuple):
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
    def __init__(self, table: Callable[[], Table]) -> None:
        """`table` gives every row. It is read once, and only if a row needs the others to be understood."""
        self._table = table

    def rejection(self, fields: dict[str, Any], columns: Columns, answer_is_logged: bool = False) -> Rejection | None:
        """`answer_is_logged` says that the output column is only a reference, beside a whole conversation."""
        worse = rejected_column(fields)
        if worse and worse in (columns.input, columns.output):
            return Rejection(worse)
        doubtful = None
        for mark in marks(fields, columns.unused):
            if not mark.is_bad or (not answer_is_logged and _rates_another_column(columns)):
                continue
            rejects = mark.is_verdict or self._surveys[mark.column].rejects(mark, columns)
            if rejects:
                return Rejection(mark.column)
            if rejects is None:
                doubtful = Rejection(mark.column, is_certain=False)
        return doubtful

    @cached_property
    def _surveys(self) -> dict[str, "_Survey"]:
        surveys: dict[str, _Survey] = defaultdict(_Survey)
        for fields, columns in self._table():
            answer = _answer(fields, columns)
            if answer is None or fields[columns.input] == "":  # Such as a row of sums or units.
                continue
            for mark in marks(fields, columns.unused):
                surveys[mark.column].add(mark.value, answer)
        return surveys


@dataclass
class _Survey:
    """What one column holds throughout the data, and how that goes with the answers."""

    rows: int = 0
    values: set[str] = field(default_factory=set)
    answers: dict[int, set[str]] = field(default_factory=dict)
    """The values that stand beside each answer, by its hash."""
    echoes: bool = True
    """Whether each answer says the same as the value beside it, as `no` does beside 0."""

    def add(self, value: str, answer: str) -> None:
        if len(self.values) <= _MOST_CLASSES:
            self.values.add(value)
        self.rows += 1
        self.echoes = self.echoes and polarity(spelling(answer)) == polarity(value)
        if len(self.answers) <= _MOST_CLASSES and value in self.values:
            self.answers.setdefault(hash(answer), set()).add(value)

    def rejects(self, mark: Mark, columns: Columns) -> bool | None:
        """Whether a value that reads as "bad" is a verdict on the answer. None where there is no telling."""
        if self._is_no_verdict(mark):
            return False
        if mark.kind in FEEDBACK:
            return columns.has_usual_output or columns.is_conversation or not self._names_answers
        may_be_class = is_number(mark.value) or mark.value in _CLASS_WORDS
        if columns.is_chat:
            is_doubtful = mark.value in _CLASS_WORDS or (may_be_class and self._names_answers)
        elif not columns.has_usual_output:
            if self._has_classes or self._names_answers:
                return False
            is_doubtful = may_be_class
        elif self._names_answers:
            return False if may_be_class else None
        else:
            is_doubtful = mark.value in _CLASS_WORDS or (may_be_class and self._has_classes and self._cuts_across)
        return None if is_doubtful else True

    def _is_no_verdict(self, mark: Mark) -> bool:
        if self.echoes and len(self.values) > 1:
            return True
        if mark.value == "0" and mark.kind != "label" and "-1" in self.values:
            return True  # Between -1 and 1, it is no vote.
        if mark.kind in LABELS and mark.value in _CLASS_WORDS:
            return bool(self._other_values)
        is_on_a_scale = mark.value == "0" or (mark.kind in LABELS and is_number(mark.value))
        return is_on_a_scale and self._has_other_numbers

    @cached_property
    def _other_values(self) -> list[str]:
        """Those that say neither "good" nor "bad"."""
        return [value for value in self.values if polarity(value) is None]

    @cached_property
    def _has_other_numbers(self) -> bool:
        return any(map(is_number, self._other_values))

    @cached_property
    def _has_classes(self) -> bool:
        return 1 < len(self.answers) <= min(self.rows // 2, _MOST_CLASSES)

    @cached_property
    def _cuts_across(self) -> bool:
        return any(len(values) > 1 for values in self.answers.values())

    @cached_property
    def _names_answers(self) -> bool:
        """Whether values and answers go one to one, as a class's number and its name do."""
        if self._cuts_across or not 1 < len(self.answers) < self.rows:
            return False
        return len(set().union(*self.answers.values())) == len(self.answers)


def graded_column(fields: dict[str, Any], columns: Columns) -> str | None:
    """A column that rates the answer on a scale. Where bad ends on that is for its author to say."""
    for column, kind, value in marks(fields, columns.unused):
        if kind in ("rating", "feedback", "score", "reward") and polarity(value) is None and is_number(value):
            return column
    return None


def _rates_another_column(columns: Columns) -> bool:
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
