"""Tokenized rows: one as Python objects, and many in an Arrow table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, overload

import numpy
import pyarrow

from flash.chat.tokenizing.turns import Tokenized, Turns
from flash.chat.vision import MultimodalPrompt
from flash.core.sample import Image, Sample
from flash.data.tables.arrow import TableBuilder
from flash.data.tables.examples import ExampleTable
from flash.data.task import Example


@dataclass(frozen=True)
class Row:
    """An example with its tokens."""

    example: Example
    prompt: list[int]
    """Empty for a row that SFT only trains on."""
    samples: list[Sample]
    """The reference answer, ready to train on. Empty unless the run is SFT."""
    images: tuple[Image, ...] = ()
    """The images in `prompt`."""

    @classmethod
    def of(cls, example: Example, tokenized: Tokenized) -> "Row":
        """Expand an example's tokens from their compact form."""
        return cls(example, tokenized.prompt.tokens, tokenized.turns.samples(), tokenized.prompt.images)

    @property
    def tokenized(self) -> Tokenized:
        """The compact form."""
        return Tokenized(MultimodalPrompt(self.prompt, self.images), Turns.of(self.samples))

    @property
    def passes(self) -> list[Sample]:
        """What the model reads of it."""
        return self.samples or [Sample(self.prompt, [], [], images=self.images)]

    @property
    def tokens(self) -> int:
        return sum(len(sample.tokens) for sample in self.samples) or len(self.prompt)

    @property
    def trained(self) -> int:
        return sum(len(sample.trained) for sample in self.samples)

    @property
    def longest(self) -> int:
        """The length of its longest sequence."""
        return max([len(self.prompt), *(len(sample.tokens) for sample in self.samples)])


class Sizes(NamedTuple):
    """A row's lengths, in tokens."""

    prompt: int
    tokens: int
    """Of all its Samples, or else of its prompt."""
    trained: int
    longest_sample: int
    longest_answer: int

    @classmethod
    def of(cls, tokenized: Tokenized) -> "Sizes":
        """Measure a row without making its Samples."""
        prompt = len(tokenized.prompt.tokens)
        tokens, trained, longest_sample, longest_answer = tokenized.turns.measure()
        return cls(prompt, tokens or prompt, trained, longest_sample, longest_answer)

    @property
    def longest(self) -> int:
        """The length of its longest sequence."""
        return max(self.prompt, self.longest_sample)


class RowImages(NamedTuple):
    """Where a row's images stand."""

    of_prompt: tuple[Image, ...]
    of_samples: Sequence[tuple[Image, ...]]

    @classmethod
    def of(cls, tokenized: Tokenized) -> "RowImages":
        """Empty for a row of text."""
        return cls(tokenized.prompt.images, tokenized.turns.images)

    def lengths(self) -> list[int]:
        """The tokens of each image that the model reads."""
        return [image.length for images in self.of_samples or [self.of_prompt] for image in images]


Size = Literal["prompt", "tokens", "trained", "longest_sample", "longest_answer"]
LISTS = ("prompt_tokens", "turn_tokens", "turn_bounds")
SCHEMA = pyarrow.schema(
    {"example": pyarrow.int64()}
    | dict.fromkeys(LISTS, pyarrow.list_(pyarrow.int32()))
    | dict.fromkeys(Sizes._fields, pyarrow.int64())
)
_NO_IMAGES = RowImages((), ())


class RowTable(Sequence[Row]):
    """Rows in the order of their examples. Each is made anew when it is asked for."""

    def __init__(self, source: ExampleTable, table: pyarrow.Table, images: dict[int, RowImages] | None = None) -> None:
        """`images` is by the index of a row's example in `source`."""
        self.source = source
        self.table = table
        self._images = images or {}
        self._order = numpy.argsort(table["example"].to_numpy(), kind="stable")
        self._example_indices: list[int] = table["example"].to_numpy()[self._order].tolist()

    @classmethod
    def build(cls, source: ExampleTable, rows: Iterable[tuple[int, Tokenized, Sizes]]) -> "RowTable":
        """A table of tokenized rows, each of which comes with the index of its example in `source`."""
        builder = TableBuilder(SCHEMA)
        images = {}
        for example_index, tokenized, sizes in rows:
            prompt, turns = tokenized
            if prompt.images or turns.images:
                images[example_index] = RowImages.of(tokenized)
            size = 4 * (len(prompt.tokens) + len(turns.tokens))
            builder.add((example_index, prompt.tokens, turns.tokens, turns.bounds, *sizes), size)
        return cls(source, builder.finish(), images)

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "RowTable":
        """A table of these rows, in their order."""
        compact = (row.tokenized for row in rows)
        source = ExampleTable.of(row.example for row in rows)
        return cls.build(source, ((index, one, Sizes.of(one)) for index, one in enumerate(compact)))

    def __len__(self) -> int:
        return len(self._example_indices)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        example_index = self._example_indices[index]
        stored = int(self._order[index])
        prompt, tokens, bounds = (self.table[name][stored].values.to_numpy().tolist() for name in LISTS)
        images = self._images.get(example_index, _NO_IMAGES)
        tokenized = Tokenized(MultimodalPrompt(prompt, images.of_prompt), Turns(tokens, bounds, images.of_samples))
        return Row.of(self.source[example_index], tokenized)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def examples(self) -> Iterator[Example]:
        """Each row's example, far sooner than through the rows."""
        return self.source.at(self._example_indices)

    def example_count(self) -> int:
        """Fewer than the rows where those are the pieces of documents."""
        return len(set(self._example_indices))

    def first_of_each_example(self) -> list[int]:
        """The index of each example's first row."""
        return numpy.unique(self._example_indices, return_index=True)[1].tolist()

    def keys(self) -> set[str]:
        """The keys of its examples."""
        return set(map(self.source.keys.__getitem__, self._example_indices))

    def sizes(self, name: Size) -> list[int]:
        """One of the `Sizes`, for each row."""
        return self.table[name].to_numpy()[self._order].tolist()

    def longest(self) -> int:
        """The length of the longest sequence."""
        return max(self.sizes("prompt") + self.sizes("longest_sample"), default=0)

    def image_lengths(self) -> list[int]:
        """The tokens of each image that the model reads."""
        return [length for images in self._images.values() for length in images.lengths()]

    def shortest(self, count: int) -> list[Row]:
        """The rows with the shortest prompts, and without images if there are enough."""
        lengths = self.sizes("prompt")

        def cost(index: int) -> tuple[bool, int]:
            return bool(self._images.get(self._example_indices[index], _NO_IMAGES).of_prompt), lengths[index]

        return [self[index] for index in sorted(range(len(self)), key=cost)[:count]]
