"""What else could explain a gain in preference accuracy: the lengths, the prompts, guessing, or unlearning both."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from flash.core.verdict import Case, PreferenceChecks, pair_score
from flash.results.paired_test import Interval, paired_interval


class _Pair(NamedTuple):
    cluster: str
    gain: float
    """Over a tie."""
    extra_tokens: int
    """How much longer the chosen answer is."""
    chosen_per_token: float
    margin: float
    swapped_margin: float | None
    """With each answer after the other's prompt. None where they have the same."""

    @property
    def stratum(self) -> int:
        """The same for differences within a factor of two. Its sign says which answer is the longer."""
        size = abs(self.extra_tokens).bit_length()
        return size if self.extra_tokens > 0 else -size


def preference_checks(cases: Sequence[Case], guessed: Mapping[str, float] | None = None) -> PreferenceChecks:
    """Of held-out pairs, at least one of which was scored. `guessed` has the score that guessing gets, by their ids."""
    pairs = [_pair_of(case) for case in cases if case.after.score is not None]
    moved = [pair for pair in pairs if pair.extra_tokens and pair.gain]
    apart = [pair for pair in pairs if pair.swapped_margin is not None]
    return PreferenceChecks(
        margin=fmean(pair.margin for pair in pairs),
        chosen_per_token=fmean(pair.chosen_per_token for pair in pairs),
        towards_longer=fmean(pair.extra_tokens * pair.gain > 0 for pair in moved) if moved else None,
        length_controlled_low=_length_controlled_low(pairs),
        prompt_controlled_low=_gain_by(_without_prompts, pairs).low if apart else None,
        swapped_high=_gain_by(lambda pair: pair.swapped_margin or 0, apart).high if apart else None,
        over_guessing_low=_over_guessing_low(cases, guessed) if guessed else None,
    )


def _over_guessing_low(cases: Sequence[Case], guessed: Mapping[str, float]) -> float:
    """A model that only guesses ranks labels of like rates by chance, and so would often come out a little ahead."""
    gains = [(case.after.score or 0.0) - guessed[case.id] for case in cases]
    return paired_interval(gains, [case.cluster or case.id for case in cases], swing=1).low


def _length_controlled_low(pairs: Sequence[_Pair]) -> float | None:
    """Pairs whose chosen answer is longer weigh as much as those where it is shorter by as much.

    A model that goes by length alone then wins as much as it loses, whatever the data's own lean.
    """
    sizes = Counter(pair.stratum for pair in pairs)
    matched = [pair for pair in pairs if sizes[-pair.stratum]]
    if len(matched) < 2:
        return None
    weights = [min(1, sizes[-pair.stratum] / sizes[pair.stratum]) for pair in matched]
    mean_weight = fmean(weights)
    mean = fmean([pair.gain for pair in matched], weights)
    # Their mean is the weighted one, and their spread is that of a ratio of two means.
    terms = [mean + (pair.gain - mean) * weight / mean_weight for pair, weight in zip(matched, weights, strict=True)]
    return paired_interval(terms, [pair.cluster for pair in matched], swing=0.5 / mean_weight).low


def _without_prompts(pair: _Pair) -> float:
    """What a prompt adds to any answer after it cancels in the mean of the margin and the swapped one."""
    return pair.margin if pair.swapped_margin is None else (pair.margin + pair.swapped_margin) / 2


def _gain_by(margin: Callable[[_Pair], float], pairs: Sequence[_Pair]) -> Interval:
    gains = [pair_score(margin(pair)) - 0.5 for pair in pairs]
    return paired_interval(gains, [pair.cluster for pair in pairs], swing=0.5)


def _pair_of(case: Case) -> _Pair:
    parts = {name: value or 0.0 for name, value in case.after.parts.items()}
    return _Pair(
        cluster=case.cluster or case.id,
        gain=(case.after.score or 0.0) - 0.5,
        extra_tokens=int(parts["chosen_tokens"] - parts["rejected_tokens"]),
        chosen_per_token=parts["chosen_log_ratio"] / parts["chosen_tokens"],
        margin=parts["chosen_log_ratio"] - parts["rejected_log_ratio"],
        swapped_margin=parts.get("swapped_margin"),
    )
