"""Did the model get better? The same held-out cases before and after, with a paired 95% interval."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, FiniteFloat

from flash.core.messages import Message

LOWER_IS_BETTER = ("loss", "kl")
_Z = 1.959964
# Student's t at 97.5% for 1 to 4 degrees of freedom, where the series in `_t_quantile` is too rough.
_SMALL_T = (12.706, 4.303, 3.182, 2.776)


class Outcome(BaseModel):
    """One case under one set of weights. The score is None where it could not be scored."""

    score: float | None
    answer: str | None = None
    cut_off: bool = False
    messages: list[Message] | None = None
    """What followed the prompt, where that was more than the answer."""


class Case(BaseModel):
    input: str
    expected: str | None
    suite: str | None = None
    before: Outcome
    after: Outcome


class Verdict(BaseModel):
    metric: str
    before: FiniteFloat
    after: FiniteFloat
    gain: FiniteFloat
    """Above zero is better, also for metrics that fall as the model improves."""
    low: FiniteFloat
    high: FiniteFloat
    cases: int
    result: Literal["better", "worse", "no clear change"]
    examples: list[Case]
    suites: list["Verdict"] = []
    """One for each suite of an `evaluations.py`."""

    def summary(self) -> str:
        return (
            f"Held-out {self.metric} went from {self.before:.4g} to {self.after:.4g} on {self.cases:,} cases, "
            f"a gain of {self.gain:+.4g} (95% interval {self.low:+.4g} to {self.high:+.4g}): {self.result}."
        )


def judge(metric: str, cases: Sequence[Case]) -> Verdict | None:
    """The verdict over the cases that were scored both times; None with fewer than two."""
    pairs = [(c.before.score, c.after.score) for c in cases if c.before.score is not None and c.after.score is not None]
    if len(pairs) < 2:
        return None
    sign = -1 if metric in LOWER_IS_BETTER else 1
    gains = [sign * (after - before) for before, after in pairs]
    levels = {score for pair in pairs for score in pair}
    levels = {0, 1} if levels <= {0, 1} else levels
    low, high = _proportion_interval(gains, max(levels) - min(levels)) if len(levels) == 2 else _t_interval(gains)
    return Verdict(
        metric=metric,
        before=statistics.fmean(before for before, _ in pairs),
        after=statistics.fmean(after for _, after in pairs),
        gain=statistics.fmean(gains),
        low=low,
        high=high,
        cases=len(pairs),
        result="better" if low > 0 else "worse" if high < 0 else "no clear change",
        examples=[case for case in cases if case.after.answer is not None][:3],
    )


def _proportion_interval(gains: list[float], prize: float) -> tuple[float, float]:
    """For right-or-wrong scores that lie `prize` apart."""
    # Bonett and Price's interval adds one imagined win and one loss. Without them, a few cases that all
    # moved the same way would give an interval of no width.
    count = len(gains) + 2
    wins, losses = (gains.count(prize) + 1) / count, (gains.count(-prize) + 1) / count
    margin = _Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return prize * max(wins - losses - margin, -1), prize * min(wins - losses + margin, 1)


def _t_interval(gains: list[float]) -> tuple[float, float]:
    mean = statistics.fmean(gains)
    margin = _t_quantile(len(gains) - 1) * statistics.stdev(gains) / math.sqrt(len(gains))
    return mean - margin, mean + margin


def _t_quantile(freedom: int) -> float:
    if freedom <= len(_SMALL_T):
        return _SMALL_T[freedom - 1]
    # The Cornish-Fisher series about the normal quantile: within 0.1% from 5 degrees of freedom on.
    return _Z + 2.372272 / freedom + 2.822499 / freedom**2 + 2.555850 / freedom**3 + 1.589534 / freedom**4
