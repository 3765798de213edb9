"""A task's examples in an Arrow table. Each becomes a Python object only while it is used."""

import dataclasses
import hashlib
import marshal
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import pyarrow

from flash.core.images import ImageData
from flash.core.messages import Message, images_of
from flash.data.location import SourceLocation
from flash.data.tables.arrow import TableBuilder
from flash.data.task import Example, within_limit

FLAGS = ("held_out", "is_dropped", "has_fault", "has_images", "has_history")
SCHEMA = pyarrow.schema(
    {
        "example": pyarrow.binary(),
        # The system prompt and the tools, which may be long and are mostly the same.
        "preamble": pyarrow.dictionary(pyarrow.int32(), pyarrow.binary()),
        "key": pyarrow.string(),
        "suite": pyarrow.string(),
    }
    | dict.fromkeys(FLAGS, pyarrow.bool_())
)
_FIELDS = [field.name for field in dataclasses.fields(Example)]
_WHERE, _PROMPT, _ANSWER, _TOOLS = map(_FIELDS.index, ("where", "prompt", "answer", "tools"))
_values_of = attrgetter(*_FIELDS)
# Later versions write equal values differently, by how often they are referred to.
_MARSHAL_VERSION = 2


class ExampleTable:
    """Examples by index. Images stay in memory beside the table, each file once."""

    def __init__(self, table: pyarrow.Table, images: dict[str, ImageData] | None = None) -> None:
        self.table = table
        self._images = images or {}
        self._examples = table["example"]
        self._preambles = table["preamble"]

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "ExampleTable":
        """An example with too much text is kept only as the reason why it is dropped."""
        builder = TableBuilder(SCHEMA)
        images: dict[str, ImageData] = {}
        for example in map(within_limit, examples):
            own = images_of(example.prompt + example.answer)
            if own:
                images |= {image.digest: image for image in own}
            packed, preamble = _pack(example, bool(own))
            has_history = len(example.prompt) > 1 and any(one["role"] == "assistant" for one in example.prompt)
            flags = (example.held_out, bool(example.drop_reason), bool(example.fault), bool(own), has_history)
            row = (packed, preamble, example.key, example.suite, *flags)
            builder.add(row, len(packed) + len(preamble))
        return cls(builder.finish(), images)

    def __len__(self) -> int:
        return self.table.num_rows

    def __getitem__(self, index: int) -> Example:
        return self._unpack(self._examples[index].as_py(), self._preambles[index].as_py())

    def __iter__(self) -> Iterator[Example]:
        return self.at(range(len(self)))

    def at(self, indices: Iterable[int]) -> Iterator[Example]:
        """The examples at these indices. Quickest for indices that ascend and lie close together."""
        waiting = iter(indices)
        index = next(waiting, None)
        start = 0
        for packed, preambles in zip(self._examples.chunks, self._preambles.chunks, strict=True):
            end = start + len(packed)
            if index is not None and start <= index < end:
                examples = packed.to_pylist()
                distinct = preambles.dictionary.to_pylist()
                chosen = preambles.indices.to_pylist()
                while index is not None and start <= index < end:
                    yield self._unpack(examples[index - start], distinct[chosen[index - start]])
                    index = next(waiting, None)
            start = end
        if index is not None:
            yield self[index]
            yield from map(self.__getitem__, waiting)

    @cached_property
    def keys(self) -> list[str]:
        """Each example's `key`."""
        return self.column("key")

    def column(self, name: str) -> list[Any]:
        """One of the small columns, for every example."""
        return self.table[name].to_pylist()

    def first_with(self, flag: str) -> Example | None:
        """The first example that is true in this column of flags."""
        flags = self.column(flag)
        return self[flags.index(True)] if True in flags else None

    def digest(self) -> str:
        """A hash of all that the examples hold."""
        digest = hashlib.sha256()
        for packed, preambles in zip(self._examples.chunks, self._preambles.chunks, strict=True):
            parts = packed.to_pylist(), preambles.dictionary.to_pylist(), preambles.indices.to_pylist()
            digest.update(marshalled(parts))
        return digest.hexdigest()

    def _load(self, packed: bytes, preamble: bytes) -> tuple[list[Any], Sequence[Any]]:
        """The example's fields, and its system prompt and tools."""
        return marshal.loads(packed), marshal.loads(preamble)

    def _unpack(self, packed: bytes, preamble: bytes) -> Example:
        values, (system, tools) = self._load(packed, preamble)
        values[_TOOLS] = tools
        values[_PROMPT][:0] = system
        values[_WHERE] = SourceLocation._make(values[_WHERE])
        example = Example(*values)
        if self._images:
            for message in example.prompt + example.answer:
                if "images" in message:
                    message["images"] = [self._images[digest] for digest in message["images"]]
        return example


def marshalled(value: Any) -> bytes:
    """The same bytes for the same value."""
    return marshal.dumps(value, _MARSHAL_VERSION)


def _pack(example: Example, has_images: bool) -> tuple[bytes, bytes]:
    values = list(_values_of(example))
    prompt = example.prompt
    if has_images:
        prompt = list(map(_with_digests, prompt))
        values[_ANSWER] = list(map(_with_digests, example.answer))
    systems = 1 if prompt and prompt[0]["role"] == "system" else 0
    values[_WHERE] = tuple(example.where)
    values[_PROMPT] = prompt[systems:]
    values[_TOOLS] = None
    return marshalled(values), marshalled((prompt[:systems], example.tools))


def _with_digests(message: Message) -> Message:
    return message | {"images": [one.digest for one in message["images"]]} if "images" in message else message
