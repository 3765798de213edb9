"""The 95% interval of a mean gain over paired cases."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_Z = 1.959964
# Student's t at 97.5% for 1 to 4 degrees of freedom, where the series in `_t_quantile` is too rough.
_SMALL_T = (12.706, 4.303, 3.182, 2.776)


class Interval(NamedTuple):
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
