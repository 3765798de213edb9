"""An algorithm only turns a step's rows into weighted Samples. One loop does the rest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from flash.core.events import Metrics
from flash.core.sample import Sample
from flash.data.tokenizing import Row
from flash.train.rollouts.episode import Episode


class Batch(NamedTuple):
    samples: list[Sample]
    metrics: Metrics
    episodes: Sequence[Episode] = ()


class Early(NamedTuple):
    """How to use the GPU while a slow environment leaves it idle."""

    train: Callable[[list[Sample]], None]
    """Gets some of the very Samples that the Batch will hold."""
    tokens: int
    """About how many at a time."""


class Algorithm(Protocol):
    def batch(self, rows: Sequence[Row], seed: int, early: Early | None = None) -> Batch: ...
