import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.core.verdict import Case, Outcome
from flash.results.paired_test import paired_test


def verdict_of(before, after, metric="reward"):
    pairs = zip(before, after, strict=True)
    return paired_test(
        metric, [Case(input="", expected=None, before=Outcome(score=b), after=Outcome(score=a)) for b, a in pairs]
    )


def test_the_interval_is_students_over_the_gains_and_one_imagined_gain_and_loss():
    # Student's sleep data. With +1.9642 and -1.9642 added, the mean is 1.3167, its error 0.4395, and t(11) is 2.201.
    verdict = verdict_of(
        [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4],
        [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0],
        "loss",
    )
    assert (verdict.low, verdict.gain, verdict.high) == pytest.approx((0.3494, 1.58, 2.2839), abs=2e-4)


def test_a_falling_loss_is_a_gain():
    high = [3.0, 2.5, 2.8, 3.1] * 3
    low = [1.0, 0.7, 0.6, 1.2] * 3
    assert [verdict_of(high, low, metric).result for metric in ("loss", "kl", "reward")] == [
        "better",
        "better",
        "worse",
    ]
    assert verdict_of(high, low, "loss").low > 0


def test_a_few_lucky_cases_prove_nothing():
    assert verdict_of([0, 0], [1, 1]).result == "no clear change"
    assert verdict_of([-1, -1], [1, 1]).result == "no clear change"
    assert verdict_of([0] * 20, [1] * 20).result == "better"


def test_unscored_cases_are_counted_and_left_out_of_both_means():
    verdict = verdict_of([1, None, 0, 0], [None, 1, 1, 0])
    assert (verdict.cases, verdict.before, verdict.after) == (4, 0, 0.5)
    assert verdict.unscored.model_dump() == {"before": 1, "after": 1}
    assert verdict_of([1, None], [1, 1]) is None


@pytest.mark.parametrize("binary", [True, False])
def test_the_interval_holds_the_true_gain_about_95_times_in_100(binary):
    rng = random.Random(0)
    held = 0
    for _ in range(1000):
        before, after = (
            [float(rng.random() < p) if binary else rng.gauss(p, 1) for _ in range(40)] for p in (0.3, 0.5)
        )
        verdict = verdict_of(before, after) if binary else verdict_of(after, before, "loss")
        held += verdict.low <= 0.2 <= verdict.high
    assert 930 <= held <= 975


@given(st.lists(st.tuples(*[st.sampled_from([0.0, 1.0]) | st.floats(-5, 5)] * 2), min_size=2))
def test_the_interval_holds_the_observed_gain_and_mirrors_when_sides_swap(pairs):
    before, after = zip(*pairs, strict=True)
    forth = verdict_of(before, after)
    back = verdict_of(after, before)
    assert forth.low <= forth.gain <= forth.high
    assert (forth.low, forth.high) == pytest.approx((-back.high, -back.low))
