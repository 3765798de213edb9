"""From cases to their verdict. It accounts for every case: what is not known of one is assumed to go either way."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from flash.core.verdict import LOWER_IS_BETTER, Case, Counts, Outcome, Result, Verdict

SHOWN_CASES = 3
_Z = 1.959964
# Student's t at 97.5% for 1 to 4 degrees of freedom, where the series in `_t_quantile` is too rough.
_SMALL_T = (12.706, 4.303, 3.182, 2.776)


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float


def paired_interval(gains: Sequence[float], clusters: Sequence[Hashable], swing: float) -> Interval:
    """Student's interval, with cluster-robust errors: cases of one cluster count as one piece of evidence.

    As in Bonett and Price's interval for paired proportions, one imagined cluster gains `swing` and one loses it.
    Without them, a few cases that all moved the same way would give an interval of no width.
    """
    members: dict[Hashable, list[float]] = defaultdict(list)
    for gain, cluster in zip(gains, clusters, strict=True):
        members[cluster].append(gain)
    usual_size = len(gains) / len(members)
    sizes = [*map(len, members.values()), usual_size, usual_size]
    sums = [*map(math.fsum, members.values()), usual_size * swing, -usual_size * swing]

    count = len(sizes)
    mean = math.fsum(sums) / sum(sizes)
    residuals = [total - size * mean for total, size in zip(sums, sizes, strict=True)]
    error = math.hypot(*residuals) / sum(sizes) * math.sqrt(count / (count - 1))
    margin = _t_quantile(count - 1) * error
    return Interval(mean - margin, mean + margin)


def _t_quantile(freedom: int) -> float:
    if freedom <= len(_SMALL_T):
        return _SMALL_T[freedom - 1]
    # The Cornish-Fisher series about the normal quantile: within 0.1% from 5 degrees of freedom on.
    return _Z + 2.372272 / freedom + 2.822499 / freedom**2 + 2.555850 / freedom**3 + 1.589534 / freedom**4


class _Range(NamedTuple):
    """The scores that an outcome may have had."""

    worst: float
    best: float


def paired_test(metric: str, cases: Sequence[Case], basis: str = "") -> Verdict | None:
    """None if fewer than two cases were scored both times. `basis` names what else the scores depend on."""
    cases = with_crashes_lowest(cases)
    pairs = [(c.before.score, c.after.score) for c in cases if c.before.score is not None and c.after.score is not None]
    if len(pairs) < 2:
        return None
    sign = -1 if metric in LOWER_IS_BETTER else 1
    clusters = [case.cluster or number for number, case in enumerate(cases)]
    at_worst, at_best = _extremes(cases, clusters, sign)
    gain = fmean(sign * (after - before) for before, after in pairs)
    interval = Interval(min(at_worst.low, gain), max(at_best.high, gain))
    examples = [case for case in cases if case.after.answer is not None][:SHOWN_CASES]
    return Verdict(
        metric=metric,
        before=fmean(before for before, _ in pairs),
        after=fmean(after for _, after in pairs),
        gain=gain,
        low=interval.low,
        high=interval.high,
        cases=len(cases),
        result=_result(interval),
        at_worst=_result(at_worst),
        clusters=len(set(clusters)),
        digest=hashlib.sha256(repr([metric, basis, sorted(case.id for case in cases)]).encode()).hexdigest()[:16],
        unscored=_count(cases, lambda one: one.score is None),
        crashed=_count(cases, lambda one: one.crashed),
        cut_off=_count(cases, lambda one: one.cut_off),
        over_limit=_count(cases, lambda one: one.limit == "user"),
        unfinished=_count(cases, lambda one: one.limit == "flash"),
        examples=[case.model_copy(update={"prompt": None}) for case in examples],
    )


def with_crashes_lowest(cases: Sequence[Case]) -> list[Case]:
    """An answer that crashed the scorer gets the lowest score of either side, and 0 at most."""
    lowest = min([0.0, *_scores(cases)])

    def scored(outcome: Outcome) -> Outcome:
        return outcome.model_copy(update={"score": lowest}) if outcome.crashed else outcome

    return [case.model_copy(update={"before": scored(case.before), "after": scored(case.after)}) for case in cases]


def _extremes(cases: Sequence[Case], clusters: Sequence[str | int], sign: int) -> tuple[Interval, Interval]:
    """The interval if every open case went against the trained model, and if every one went its way."""
    scores = [sign * score for score in _scores(cases)]
    seen = _Range(min(scores), max(scores))
    # Where every scored answer was wrong, an unscored one may still have been right.
    possible = seen if sign < 0 else _Range(min(seen.worst, 0.0), max(seen.best, 1.0))

    def range_of(outcome: Outcome) -> _Range:
        if outcome.score is None or outcome.limit == "flash":
            return possible
        return _Range(sign * outcome.score, sign * outcome.score)

    # Or one very bad answer of the trained model would lower all the start's crashes with it.
    scored_before = [case.before.score for case in cases if case.before.score is not None and not case.before.crashed]
    lowest_before = min([0.0, *scored_before]) if scored_before else seen.worst

    def best_before(case: Case) -> float:
        return lowest_before if case.before.crashed and not case.after.crashed else range_of(case.before).best

    least = [range_of(case.after).worst - best_before(case) for case in cases]
    most = [range_of(case.after).best - range_of(case.before).worst for case in cases]
    if sign < 0:  # The spread of losses only says how hard the cases are, so the gains give the scale.
        swing = math.hypot(*least, *most) / math.sqrt(2 * len(cases))
        return paired_interval(least, clusters, swing), paired_interval(most, clusters, swing)
    # The next case could swing over the reward's whole scale, however small the gains so far.
    swing = max(seen.best - seen.worst, *map(abs, least + most)) or possible.best - possible.worst
    intervals = [paired_interval(gains, clusters, swing) for gains in (least, most)]
    at_worst, at_best = (Interval(max(low, -swing), min(high, swing)) for low, high in intervals)
    return at_worst, at_best


def _scores(cases: Sequence[Case]) -> list[float]:
    return [one.score for case in cases for one in (case.before, case.after) if one.score is not None]


def _result(interval: Interval) -> Result:
    if interval.low > 0:
        return "better"
    return "worse" if interval.high < 0 else "no clear change"


def _count(cases: Sequence[Case], holds: Callable[[Outcome], bool]) -> Counts:
    return Counts(before=sum(holds(case.before) for case in cases), after=sum(holds(case.after) for case in cases))
