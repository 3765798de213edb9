"""Tokenizes examples, and keeps account of those that cannot be used."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from flash.chat.template import RefusedError
from flash.chat.vision import Prompt
from flash.core.messages import Message, Tool
from flash.core.sample import Image, Sample
from flash.core.spec import MOST_CONTEXT_TOKENS, RunSpec
from flash.core.wording import counted
from flash.envs.place import Place, first_few
from flash.envs.task import Example


@dataclass(frozen=True)
class Row:
    example: Example
    prompt: list[int]
    """Empty for a row that SFT only trains on."""
    samples: list[Sample]
    """The reference answer, ready to train on. Empty unless the run is SFT."""
    images: tuple[Image, ...] = ()
    """Those of `prompt`."""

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
        """Of its sequences."""
        return max([len(self.prompt), *(len(sample.tokens) for sample in self.samples)])


class Tokenizing(Protocol):
    """A Renderer, or a RoughRenderer."""

    positions: int | None
    takes_images: bool

    def prompt_with_images(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Prompt: ...

    def samples(self, messages: Sequence[Message], first: int = 0, tools: Sequence[Tool] = ()) -> list[Sample]: ...


def context_limit(spec: RunSpec, positions: int | None) -> int:
    """The most tokens that a row or an episode may have."""
    own = MOST_CONTEXT_TOKENS if "max_context_tokens" in spec.undecided else spec.train.max_context_tokens
    return min(own, positions or own)


class Encoder:
    def __init__(self, spec: RunSpec, renderer: Tokenizing, held_out: bool) -> None:
        self._renderer, self._supervised = renderer, not spec.has_rollouts
        self._prompts = held_out or spec.has_rollouts
        self.dropped: dict[str, list[Place]] = defaultdict(list)
        self.too_long_tokens = 0
        """Those that the rows which are too long would have trained, or for GRPO and OPD their prompts'."""
        context = context_limit(spec, renderer.positions)
        own = context != renderer.positions
        self._limit_name = f"train.max_context_tokens = {context}" if own else f"the model's {context} positions"
        self._limit, self._largest_dropped_image = context, 0
        if spec.has_rollouts:
            self._limit -= spec.train.max_completion_tokens
            self._limit_name += f", less {spec.train.max_completion_tokens} for the completion"

    def rows(self, examples: Iterable[Example], most: int, needs_answer: bool = True) -> list[Row]:
        return list(islice((row for example in examples if (row := self.row(example, needs_answer))), most))

    def row(self, example: Example, needs_answer: bool = True) -> Row | None:
        row = example.flaw or self._encode(example, needs_answer and self._supervised)
        if isinstance(row, Row):
            return row
        self.dropped[row].append(example.where)
        return None

    def account(self, noun: str) -> list[str]:
        lines = []
        for reason, places in self.dropped.items():
            why = f"too long (over {self._limit_name})" if reason == "too long" else reason
            lines.append(f"{counted(len(places), noun)} dropped, {why}: {first_few(places)}")
            if reason == "too long":
                kind = "to train on" if self._supervised else "of prompts"
                lines[-1] += f"; that is {counted(self.too_long_tokens, 'token')} {kind}"
            if reason == "too long" and (largest := self._largest_dropped_image):
                lines[-1] += f"; one image there takes {largest:,} tokens"
        return lines

    def _encode(self, example: Example, needs_answer: bool) -> Row | str:
        """The Row, or why there is none."""
        if needs_answer and not example.answer:
            return "empty output"
        messages, first = example.prompt + example.answer, len(example.prompt) - example.earlier_turns
        try:
            prompt = self._renderer.prompt_with_images(example.prompt, example.tools) if self._prompts else Prompt([])
            samples = self._renderer.samples(messages, first, example.tools) if self._supervised else []
        except RefusedError as error:
            return str(error)
        if needs_answer and not samples:
            return "nothing to train on"
        row = Row(example, prompt.tokens, samples, prompt.images)
        if row.longest > self._limit:
            self.too_long_tokens += row.trained or len(row.prompt)
            lengths = (image.length for sample in row.passes for image in sample.images)
            self._largest_dropped_image = max([self._largest_dropped_image, *lengths])
            return "too long"
        return row
