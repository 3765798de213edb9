"""An algorithm only turns a step's rows into weighted Samples. One loop does the rest."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from flash.core.events import Metrics
from flash.core.sample import Sample
from flash.train.episode import Episode
from flash.train.rows import Row


class Batch(NamedTuple):
    samples: list[Sample]
    metrics: Metrics
    episodes: Sequence[Episode] = ()


class Algorithm(Protocol):
    def batch(self, rows: Sequence[Row], seed: int) -> Batch: ...
