"""A tokenized conversation in a compact form, which holds only what each trained turn adds to the one before."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from flash.chat.vision import MultimodalPrompt
from flash.core.messages import Message, Tool
from flash.core.sample import Image, Sample, common_length


class TokenizeRequest(NamedTuple):
    """What is to be tokenized."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    first: int | None
    """The assistant's turns from this index on are trained. None for no training."""
    prompt_length: int | None
    """So many messages make a prompt to sample from. None for no prompt."""


@dataclass(slots=True)
class Turns:
    """A conversation's Samples. It grows with their trained turns, also where each is a Sample of its own."""

    tokens: list[int] = field(default_factory=list)
    """What the turns add, one after another."""
    bounds: list[int] = field(default_factory=list)
    """Three for each turn: how many tokens it keeps of the turn before, and where its answer starts and ends.

    A turn that keeps them all is part of the same Sample.
    """
    images: Sequence[tuple[Image, ...]] = ()
    """For each Sample, if any has some."""

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Turns":
        """Of Samples whose weights are one, and which end with a trained token."""
        turns = cls(images=[sample.images for sample in samples] if any(one.images for one in samples) else ())
        before: list[int] = []
        for sample in samples:
            kept = min(common_length(before[:-1], sample.tokens), sample.trained[0])
            turns.tokens += sample.tokens[kept:]
            before = sample.tokens
            for _, run in groupby(enumerate(sample.trained), key=lambda pair: pair[1] - pair[0]):
                positions = [position for _, position in run]
                turns.bounds += kept, positions[0], positions[-1] + 1
                kept = positions[-1] + 1
        return turns

    def samples(self) -> list[Sample]:
        """As `Renderer.samples` gives them."""
        samples: list[Sample] = []
        taken = 0
        for kept, start, end in self._turns():
            if not samples or kept != len(samples[-1].tokens):
                images = self.images[len(samples)] if self.images else ()
                samples.append(Sample(samples[-1].tokens[:kept] if samples else [], [], [], images=images))
            samples[-1].tokens.extend(self.tokens[taken : taken + end - kept])
            samples[-1].trained.extend(range(start, end))
            samples[-1].weights.extend([1.0] * (end - start))
            taken += end - kept
        return samples

    def measure(self) -> tuple[int, int, int, int]:
        """The tokens of all Samples, the trained ones, the longest Sample's, and the longest answer's."""
        tokens = trained = longest = longest_answer = length = 0
        for kept, start, end in self._turns():
            tokens += end - kept if kept == length else end
            trained += end - start
            longest = max(longest, end)
            longest_answer = max(longest_answer, end - start)
            length = end
        return tokens, trained, longest, longest_answer

    def _turns(self) -> Iterable[tuple[int, int, int]]:
        bounds = iter(self.bounds)
        return zip(bounds, bounds, bounds, strict=True)


class Tokenized(NamedTuple):
    """Either part is empty if it was not asked for."""

    prompt: MultimodalPrompt
    turns: Turns


def trained_turns(messages: Sequence[Message], first: int) -> list[int]:
    """The indexes of the assistant's turns from `first` on, less those with no weight."""
    later = range(max(first, 1), len(messages))
    return [index for index in later if messages[index]["role"] == "assistant" and messages[index].get("weight", 1)]
