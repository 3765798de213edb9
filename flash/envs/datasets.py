"""Reads data files from inside an `environment.py`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flash.core.messages import answer_of, briefly
from flash.data.formats.columns import ColumnFinder, Columns
from flash.data.formats.conversations import conversation, has_image_part, question_of, user_text
from flash.data.formats.images import UNREAD
from flash.data.location import LocatedError
from flash.data.readers import read_records
from flash.envs.api import TaskExample

Source = str | Path | Iterable[dict[str, Any] | str]

_encodings: dict[str, str] = {}
_default_encoding: str | None = None


@dataclass(frozen=True)
class Dataset:
    examples: list[TaskExample]


def use_encodings(by_path: dict[str, str], default: str) -> None:
    """For an environment's process, which is told them: its `pip` may have replaced the library that detects them."""
    global _default_encoding
    _encodings.update(by_path)
    _default_encoding = default


def load_records(path: str | Path) -> list[dict[str, Any]]:
    rows = []
    encoding = _encodings.get(str(Path(path).resolve()), _default_encoding)
    for where, fields, fault in read_records(Path(path), columns=ColumnFinder().likely_names, encoding=encoding):
        if fault:
            raise LocatedError(where, fault)
        rows.append(fields)
    return rows


def load_task_examples(source: Source) -> list[TaskExample]:
    """From a file, or from rows."""
    rows = load_records(source) if isinstance(source, str | Path) else source
    return [replace(task_example_from_record(row), id=positional_id(index)) for index, row in enumerate(rows)]


def load_dataset(source: Source) -> Dataset:
    return Dataset(load_task_examples(source))


def task_example_from_record(record: dict[str, Any] | str) -> TaskExample:
    fields = {"input": record} if isinstance(record, str) else record
    return task_example(fields, _FINDER.find(fields))


def positional_id(index: int) -> str:
    return f"example_{index:06}"


_FINDER = ColumnFinder(lenient=True)


def task_example(fields: dict[str, Any], columns: Columns, multi_turn: bool = False) -> TaskExample:
    """The row as an `environment.py` gets it. One that plays the later turns itself gets only the first as input."""
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    output = fields.get(columns.output or "")
    if not (columns.is_conversation or has_image_part(fields[columns.input])):
        return TaskExample(fields, question_of(fields, columns), None, metadata, output)
    talk = conversation(fields, columns, lambda _: UNREAD)
    if output is None and talk.last_turn is not None and not talk.is_unwanted:
        output = answer_of(talk.answer[talk.last_turn])
    asked = talk.prompt if multi_turn else talk.prompt + talk.answer
    return TaskExample(fields, user_text(briefly(message, lambda _: "") for message in asked), None, metadata, output)
