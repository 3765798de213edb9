"""Reads the parts and the reason of what a user's reward returned. They are only shown, so no fault in them raises."""

import math
import numbers
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from flash.core.reward_parts import MOST_PARTS
from flash.envs.api import RewardMetric


class Details(NamedTuple):
    """What a reward says beside its score, before secrets are masked in it."""

    parts: tuple[tuple[str, float | None], ...] = ()
    reason: str | None = None
    problem: str | None = None
    """Why some of the parts cannot be shown."""


def details_of(result: Any) -> Details:
    """`result` is a number, a RewardResult or an EvalResult."""
    try:
        reason = getattr(result, "reason", None)
        reasons = [_text(reason)] if reason else []
    except Exception as error:
        return Details(problem=f"the reward's `reason` cannot be read: {type(error).__name__}")
    parts = []
    problem = None
    try:
        metrics = _metrics_of(result)
        for metric in metrics[:MOST_PARTS]:
            name = _text(metric.name)
            given = _number_of(metric)
            value = finite(given)
            parts.append((name, value))
            if value is None and given is not None:
                problem = f"a part of the reward is not a finite number, and is left out of its curve: {name}"
            if getattr(metric, "reason", None):
                reasons.append(f"{name}: {_text(metric.reason)}")
        if len(metrics) > MOST_PARTS:
            problem = f"the reward has more than {MOST_PARTS} parts; only the first {MOST_PARTS} are kept"
    except Exception:
        problem = "the reward's `metrics` must be a list of RewardMetric, or a dict of names and numbers"
    return Details(tuple(parts), "\n".join(reasons) or None, problem)


def finite(value: Any) -> float | None:
    """None for whatever is not a finite number."""
    if getattr(value, "ndim", None) == 0:  # numpy's and torch's scalars
        value = value.item()
    try:
        return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
    except OverflowError:  # An integer beyond any float.
        return None


def _metrics_of(result: Any) -> list[Any]:
    """One more than may be kept, if there are that many."""
    metrics = getattr(result, "metrics", None) or ()
    if isinstance(metrics, Mapping):
        metrics = (RewardMetric(name, score) for name, score in metrics.items())
    return list(islice(metrics, MOST_PARTS + 1))


def _number_of(metric: Any) -> Any:
    """Its score. Without one, its value if that is a number, or else whether it is a success."""
    if metric.score is not None:
        return metric.score
    value = finite(getattr(metric, "value", None))
    return getattr(metric, "success", None) if value is None else value


def _text(value: Any) -> str:
    return str(value).encode(errors="replace").decode()  # Half of a surrogate pair could not be sent.
