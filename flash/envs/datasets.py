"""Reads data files from inside an `environment.py`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flash.core.messages import answer_of, with_image_labels
from flash.data.formats.columns import ColumnFinder, Columns
from flash.data.formats.conversations import has_image_part, question_of, to_conversation, user_text
from flash.data.formats.images import UNREAD
from flash.data.formats.request_logs import MESSAGES, without_envelope
from flash.data.location import LocatedError
from flash.data.readers import read_records
from flash.envs.api import TaskExample

Source = str | Path | Iterable[dict[str, Any] | str]

USUAL_NAMES = ColumnFinder(lenient=True)
_encodings: dict[str, str] = {}
_default_encoding: str | None = None


@dataclass(frozen=True)
class Dataset:
    """A list of examples."""

    examples: list[TaskExample]


def use_encodings(by_path: dict[str, str], default: str) -> None:
    """Set the files' encodings in an environment server: its `pip` may have replaced the library that detects them."""
    global _default_encoding
    _encodings.update(by_path)
    _default_encoding = default


def load_records(path: str | Path) -> list[dict[str, Any]]:
    """The rows of a data file in any format that Flash reads."""
    rows = []
    encoding = _encodings.get(str(Path(path).resolve()), _default_encoding)
    for where, fields, fault in read_records(Path(path), columns=USUAL_NAMES.likely_names, encoding=encoding):
        if fault:
            raise LocatedError(where, fault)
        rows.append(fields)
    return rows


def load_task_examples(source: Source) -> list[TaskExample]:
    """Numbered examples, from a file or from rows."""
    rows = load_records(source) if isinstance(source, str | Path) else source
    return [replace(task_example_from_record(row), id=positional_id(index)) for index, row in enumerate(rows)]


def load_dataset(source: Source) -> Dataset:
    """`load_task_examples`, as a Dataset."""
    return Dataset(load_task_examples(source))


def task_example_from_record(record: dict[str, Any] | str) -> TaskExample:
    """The example of one row, by the usual column names."""
    fields = {"input": record} if isinstance(record, str) else record
    fields = USUAL_NAMES.with_nested(fields)
    return task_example(fields, USUAL_NAMES.find(fields))


def positional_id(index: int) -> str:
    """The id of a row that has none of its own."""
    return f"example_{index:06}"


def task_example(fields: dict[str, Any], columns: Columns, multi_turn: bool = False) -> TaskExample:
    """The row as an `environment.py` gets it. One that plays the later turns itself gets only the first as input."""
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    output = fields.get(columns.output or "")
    if not (columns.is_conversation or has_image_part(fields[columns.input])):
        return TaskExample(fields, question_of(fields, columns), None, metadata, output)
    chat = to_conversation(fields, columns, lambda _: UNREAD)
    if columns.input.endswith(MESSAGES) and without_envelope(output, is_response=True) is not output:
        output = None  # The reference is the response's message, which `chat` has.
    if output is None and chat.last_turn is not None and not chat.is_unwanted:
        output = answer_of(chat.answer[chat.last_turn])
    asked = chat.prompt if multi_turn else chat.prompt + chat.answer
    return TaskExample(
        fields, user_text(with_image_labels(message, lambda _: "") for message in asked), None, metadata, output
    )
