"""A run's metrics, downsampled to be drawn. Each point keeps its lowest and highest value, so no spike is lost."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from flash.core.events import Metrics
from flash.core.reward_parts import CURVE_PREFIX

# A worker may name its metrics anew at each step.
MOST_CURVES = 200
# So may a reward name its parts at each attempt. They leave room for Flash's own metrics.
MOST_CURVES_WITH_PARTS = 150


class Curve(BaseModel):
    """The lists are as long as each other. Stretches in which nothing was measured are left out."""

    steps: list[int] = []
    """The last step of each stretch that has a value."""
    mean: list[float] = []
    low: list[float] = []
    high: list[float] = []


class Curves(BaseModel):
    """A run's metrics, downsampled to be drawn."""

    stride: int
    """How many steps make one point: a power of two."""
    after: int
    """The points are those of the steps after this one."""
    attempt: int
    """A new attempt takes some steps again, which outdates what was read before it."""
    curves: dict[str, Curve]


class Stretch(NamedTuple):
    """The steps that make one point."""

    steps: Sequence[int]
    metrics: Sequence[Metrics]


def stride_for(steps: int, points: int) -> int:
    """It changes only when the run has doubled, so a reader can mostly add to the points that it has."""
    return 1 << max(-(-steps // points) - 1, 0).bit_length()


def downsample(stretches: Iterable[Stretch]) -> dict[str, Curve]:
    """Each metric's curve, with a point for each stretch."""
    curves: dict[str, Curve] = {}
    for steps, metrics in stretches:
        for name, values in _columns(metrics):
            if name not in curves and len(curves) >= (MOST_CURVES_WITH_PARTS if _is_part(name) else MOST_CURVES):
                continue
            try:
                total = sum(values)
                last = steps[-1]
            except TypeError:  # Some steps have no value. To look for those first would take as long as the rest.
                measured = {step: value for step, value in zip(steps, values, strict=True) if value is not None}
                values = [*measured.values()]
                if not values:
                    continue
                total = sum(values)
                last = max(measured)
            curve = curves.get(name) or curves.setdefault(name, Curve())
            curve.steps.append(last)
            curve.mean.append(total / len(values))
            curve.low.append(min(values))
            curve.high.append(max(values))
    return curves


def add_start(curves: dict[str, Curve], held_out: float | None) -> None:
    """Begins the held-out curve with the score from before training, which belongs to no step."""
    if held_out is None or "held_out" not in curves:
        return
    curve = curves["held_out"]
    curve.steps.insert(0, 0)
    for values in (curve.mean, curve.low, curve.high):
        values.insert(0, held_out)


def _columns(metrics: Sequence[Metrics]) -> Iterable[tuple[str, Sequence[Any]]]:
    names = tuple(metrics[0])
    if all(map(names.__eq__, map(tuple, metrics))):  # As nearly always.
        return zip(names, zip(*map(dict.values, metrics), strict=True), strict=True)
    every = sorted(set[str]().union(*metrics), key=lambda name: (_is_part(name), name))
    return ((name, [one.get(name) for one in metrics]) for name in every[:MOST_CURVES])


def _is_part(name: str) -> bool:
    return name.startswith(CURVE_PREFIX)
