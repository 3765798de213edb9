"""Successive halving: at each rung the better half of the trials goes on, to twice as many steps.

A rung is a share of a trial's own full-length schedule, so the winner takes the very steps of a run of its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flash.core.sweep import RungScore, Trial
from flash.core.verdict import LOWER_IS_BETTER


class Rung(NamedTuple):
    """How many trials train how far."""

    trials: int
    share: float

    def step(self, steps: int) -> int:
        """Its step, in a schedule of so many."""
        return math.ceil(self.share * steps)


class Standing(NamedTuple):
    """Who is still in the running."""

    rung: int
    """The first that is not complete. Past the last one, the only contender has won."""
    contenders: list[Trial]
    """The best of the rung before comes first. There are none if every trial has diverged."""


def rungs_for(trials: int) -> list[Rung]:
    """The first has every trial, and the last has one, which it takes to the end."""
    cuts = (trials - 1).bit_length()
    return [Rung(math.ceil(trials / 2**cut), 2 ** (cut - cuts)) for cut in range(cuts + 1)]


def standing_of(trials: Sequence[Trial], metric: str, objective: str) -> Standing:
    """Follows from the scores alone. So where a leader diverges, the best of those that it had beaten moves up."""
    rungs = rungs_for(len(trials))
    contenders = [trial for trial in trials if not trial.diverged]
    for number, rung in enumerate(rungs):
        contenders = contenders[: rung.trials]
        if any(len(trial.scores) <= number for trial in contenders):
            return Standing(number, contenders)
        contenders.sort(key=lambda trial: _badness(trial.scores[number], metric, objective))
    return Standing(len(rungs), contenders)


def _badness(scored: RungScore, metric: str, objective: str) -> tuple[float, float]:
    """Early on, a reward is often zero for every trial, while their training losses already differ."""

    def lower_is_better(name: str, value: float | None) -> float:
        if value is None:
            return math.inf
        return value if name in LOWER_IS_BETTER else -value

    return lower_is_better(metric, scored.score), lower_is_better(objective, scored.objective)


def steps_left(rungs: Sequence[Rung], first: int, trials: Sequence[tuple[int, int]]) -> int:
    """From rung `first` on, if the longest trials win. Each is given as its steps in all, and those taken so far."""
    longest_first = sorted(trials, reverse=True)
    total = 0
    for place, (steps, taken) in enumerate(longest_first):
        reached = max((rung.step(steps) for rung in rungs[first:] if place < rung.trials), default=0)
        total += max(0, reached - taken)
    return total
