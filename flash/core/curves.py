"""A run's metrics, thinned to be drawn. Each point keeps its lowest and highest value, so no spike is lost."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from flash.core.events import Metrics

# A worker may name its metrics anew at each step.
MOST_CURVES = 200


class Curve(BaseModel):
    """The lists are as long as each other. Stretches in which nothing was measured are left out."""

    steps: list[int] = []
    """The last step of each stretch that has a value."""
    mean: list[float] = []
    low: list[float] = []
    high: list[float] = []


class Curves(BaseModel):
    stride: int
    """How many steps make one point: a power of two."""
    after: int
    """The points are those of the steps after this one."""
    attempt: int
    """A new attempt takes some steps again, which outdates what was read before it."""
    curves: dict[str, Curve]


class Stretch(NamedTuple):
    steps: Sequence[int]
    metrics: Sequence[Metrics]


def stride_for(steps: int, points: int) -> int:
    """It changes only when the run has doubled, so a reader can mostly add to the points that it has."""
    return 1 << max(-(-steps // points) - 1, 0).bit_length()


def thin(stretches: Iterable[Stretch]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for steps, metrics in stretches:
        for name in sorted(set[str]().union(*metrics)):
            values = [value for one in metrics if (value := one.get(name)) is not None]
            if not values or (name not in curves and len(curves) == MOST_CURVES):
                continue
            curve = curves.get(name) or curves.setdefault(name, Curve())
            curve.steps.append(
                next(steps[at] for at in reversed(range(len(steps))) if metrics[at].get(name) is not None)
            )
            curve.mean.append(sum(values) / len(values))
            curve.low.append(min(values))
            curve.high.append(max(values))
    return curves
