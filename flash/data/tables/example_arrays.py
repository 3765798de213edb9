"""An ExampleTable as JSON and plain arrays. Unlike its own marshalled values, they are safe to read from anyone."""

import marshal
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

import numpy
import pyarrow
from pydantic import AfterValidator, ConfigDict, NonNegativeInt, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from flash.core.errors import InputError
from flash.core.messages import Tool
from flash.data.tables.arrays import append_integers, read_bytes, read_integers, read_offsets
from flash.data.tables.examples import FLAGS, SCHEMA, ExampleTable, marshalled
from flash.data.task import KEY_CHARS, MAX_TEXT_CHARS, Example

# Each takes some kilobytes of memory, however few rows it has.
MAX_BATCHES = 20_000
_MALFORMED = "an uploaded example is malformed"
_HEXADECIMAL = b"0123456789abcdef"


class _Function(TypedDict):
    name: str
    arguments: dict[str, Any]


class _Call(TypedDict):
    id: NotRequired[Any]
    type: Literal["function"]
    function: _Function


class _Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: NotRequired[str]
    tool_call_id: NotRequired[str]
    tool_calls: NotRequired[list[_Call]]
    reasoning_content: NotRequired[str]
    weight: NotRequired[Literal[0]]


def _named(tool: Tool) -> Tool:
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool has no name")
    return tool


_WRITER: TypeAdapter[Any] = TypeAdapter(Any)
_CONFIG = ConfigDict(cache_strings="keys")
# Example's fields in their order, for a dataset that has neither preferences nor faults.
_VALUES: TypeAdapter[tuple[Any, ...]] = TypeAdapter(
    tuple[
        NonNegativeInt,  # number
        tuple[str, int | None, str],  # where
        str,  # input
        list[_Message],  # prompt
        list[_Message],  # answer
        None,  # tools, which are in the preamble
        NonNegativeInt,  # earlier_turns
        str,  # variant
        str,  # columns
        str | None,  # reference
        bool,  # held_out
        None,  # suite
        str | None,  # drop_reason
        str | None,  # warning
        None,  # fault
        tuple[()],  # rejected
    ],
    config=_CONFIG,
)
_PREAMBLE: TypeAdapter[tuple[Any, ...]] = TypeAdapter(
    tuple[list[_Message], list[Annotated[Tool, AfterValidator(_named)]]], config=_CONFIG
)


class _JsonExamples(ExampleTable):
    """Each example is validated when it is used, and raises InputError if it is malformed."""

    def _load(self, packed: bytes, preamble: bytes) -> tuple[list[Any], Sequence[Any]]:
        try:
            return list(_VALUES.validator.validate_json(packed)), _PREAMBLE.validator.validate_json(preamble)
        except ValidationError:
            raise InputError(_MALFORMED) from None

    def _unpack(self, packed: bytes, preamble: bytes) -> Example:
        example = super()._unpack(packed, preamble)
        if example.earlier_turns > len(example.prompt) or not (example.prompt or example.drop_reason):
            raise InputError(_MALFORMED)
        return example


def write_examples(examples: ExampleTable, folder: Path) -> bool:
    """Fills an empty folder. False if JSON would change an example, or one or all are too large."""
    batches = examples.table.to_batches()
    if len(batches) > MAX_BATCHES:
        return False
    for batch in batches:
        preambles = batch["preamble"]
        try:
            _append_texts(folder / "text", list(map(_values_as_json, batch["example"].to_pylist())))
            _append_texts(folder / "preamble", list(map(_preamble_as_json, preambles.dictionary.to_pylist())))
        except ValueError:
            return False
        flags = sum(numpy.asarray(batch[name]).astype(int) << bit for bit, name in enumerate(FLAGS))
        append_integers(folder / "flags", flags)
        append_integers(folder / "preamble_numbers", preambles.indices)
        append_integers(folder / "batches", [len(batch), len(preambles.dictionary)])
        with (folder / "keys").open("ab") as file:
            file.write("".join(batch["key"].to_pylist()).encode())
    return True


def has_examples(folder: Path) -> bool:
    """Whether it holds such files."""
    return (folder / "text").exists()


def examples_from(folder: Path) -> ExampleTable:
    """Maps those files, and parses no example yet. Raises InputError unless they fit one another."""
    texts = _read_texts(folder / "text")
    preambles = _read_texts(folder / "preamble")
    numbers = read_integers(folder / "preamble_numbers", below=len(preambles))
    bits = read_integers(folder / "flags", below=2 ** len(FLAGS))
    sizes = read_integers(folder / "batches", below=len(texts) + 1)
    if len(sizes) > 2 * MAX_BATCHES:
        raise InputError("their examples are in too many batches")
    rows = sizes[::2]
    distinct = sizes[1::2]
    count = len(texts)
    if not (len(rows) == len(distinct) and rows.sum() == len(numbers) == len(bits) == count):
        raise InputError("their examples' files have different lengths")
    if distinct.sum() != len(preambles) or (numbers >= distinct.repeat(rows)).any():
        raise InputError("an example's preamble is missing")
    columns = {"example": texts, "key": _read_keys(folder / "keys", count), "suite": pyarrow.nulls(count, "string")}
    columns |= {name: pyarrow.array(bits & (1 << bit) > 0) for bit, name in enumerate(FLAGS)}
    batches = []
    start = first_preamble = 0
    for length, preamble_count in zip(rows.tolist(), distinct.tolist(), strict=True):
        batch = {name: column.slice(start, length) for name, column in columns.items()}
        own = preambles.slice(first_preamble, preamble_count)
        batch["preamble"] = pyarrow.DictionaryArray.from_arrays(numbers[start : start + length], own)
        batches.append(pyarrow.record_batch(batch, schema=SCHEMA))
        start += length
        first_preamble += preamble_count
    return _JsonExamples(pyarrow.Table.from_batches(batches, SCHEMA))


def _values_as_json(packed: bytes) -> bytes:
    return _as_json(tuple(marshal.loads(packed)), _VALUES)


def _preamble_as_json(preamble: bytes) -> bytes:
    system, tools = marshal.loads(preamble)
    return _as_json((system, list(tools)), _PREAMBLE)


def _as_json(values: tuple[Any, ...], reader: TypeAdapter[tuple[Any, ...]]) -> bytes:
    """Raises ValueError unless it reads back exactly. Marshalled values show their types and their keys' order."""
    text = _WRITER.dump_json(values)
    if len(text) > MAX_TEXT_CHARS or marshalled(reader.validator.validate_json(text)) != marshalled(values):
        raise ValueError("JSON cannot hold it")
    return text


def _append_texts(path: Path, texts: list[bytes]) -> None:
    with path.open("ab") as file:
        file.writelines(texts)
    append_integers(path.with_suffix(".lengths"), list(map(len, texts)))


def _read_texts(file: Path) -> pyarrow.BinaryArray:
    content = read_bytes(file)
    offsets = read_offsets(file, len(content), longest=MAX_TEXT_CHARS)
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(content)]
    return pyarrow.Array.from_buffers(pyarrow.binary(), len(offsets) - 1, buffers)


def _read_keys(file: Path, count: int) -> pyarrow.StringArray:
    """They are written into each checkpoint."""
    if file.stat().st_size != count * KEY_CHARS or (keys := file.read_bytes()).translate(None, _HEXADECIMAL):
        raise InputError("their examples' keys are malformed")
    return pyarrow.array(numpy.frombuffer(keys, f"S{KEY_CHARS}"), pyarrow.string())
