"""Reads data files from inside an `environment.py`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flash.envs.api import TaskExample
from flash.envs.columns import ColumnFinder
from flash.envs.place import PlacedError
from flash.envs.readers import read_records
from flash.envs.shapes import task_example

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
            raise PlacedError(where, fault)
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
