"""From several models' outcomes on the same cases to their scores, and to the verdict between each two."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean, median

from flash.core.errors import ScoringError
from flash.core.evaluation import EvaluatedCase, Evaluation, ModelPair, ModelScore
from flash.core.verdict import LOWER_IS_BETTER, Counts, Outcome, Targets, Verdict
from flash.core.wording import counted
from flash.results.paired_test import Interval, paired_interval
from flash.spec.jobs import ModelSpec


@dataclass
class Measured:
    """What one model made of the cases, and what that took."""

    model: ModelSpec
    outcomes: dict[str, Outcome]
    """By the case's id."""
    seconds: float
    latencies: list[float] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    targets: Targets = field(default_factory=dict)
    """In its own tokens. A loss is a mean over those, so two compare only where these are the same."""
    caveats: list[str] = field(default_factory=list)


VerdictBetween = Callable[[Measured, Measured], Verdict]
"""That of a run which began as the first and ended as the second."""


def compare_models(
    metric: str, cases: Sequence[EvaluatedCase], measured: Sequence[Measured], between: VerdictBetween
) -> Evaluation:
    """Raises ScoringError unless at least two cases were scored for every model."""
    names = [one.model.name for one in measured]
    every = [outcome for case in cases for outcome in case.outcomes.values()]
    lowest = min([0.0, *(one.score for one in every if one.score is not None)])
    scores = {name: [lowest if one.crashed else one.score for one in _of(name, cases)] for name in names}
    shared = [at for at in range(len(cases)) if all(scores[name][at] is not None for name in names)]
    if len(shared) < 2:
        errors = [one.error for one in every if one.error]
        cause = f". The last failure: {errors[-1]}" if errors else ""
        raise ScoringError(f"fewer than two cases of `{metric}` could be scored for every model{cause}")
    evaluation = Evaluation(metric=metric, cases=len(cases), models=[], pairs=[])
    for one in measured:
        own = scores[one.model.name]
        outcomes = _of(one.model.name, cases)
        score = fmean(own[at] or 0.0 for at in shared)
        interval = _interval(metric, own, outcomes, [case.cluster for case in cases])
        evaluation.models.append(_model_score(one, outcomes, score, interval))
        evaluation.caveats += _caveats(one.model.name, outcomes)
    for a, b in combinations(measured, 2):
        if metric in LOWER_IS_BETTER and a.targets != b.targets:
            why = "a loss is a mean over tokens, and theirs differ; set environment.reward"
            evaluation.caveats.append(f"{a.model.name} and {b.model.name} cannot be compared: {why}")
        else:
            evaluation.pairs.append(_pair(a, b, between))
    return evaluation


def _of(name: str, cases: Sequence[EvaluatedCase]) -> list[Outcome]:
    return [case.outcomes[name] for case in cases]


def _interval(metric: str, scores: list[float | None], outcomes: list[Outcome], clusters: list[str]) -> Interval:
    """As Agresti and Coull's, it imagines one more cluster at each end of the scale."""
    seen = [score for score in scores if score is not None]
    ends = seen if metric in LOWER_IS_BETTER else [*seen, 0.0, 1.0]
    least = min(ends)
    most = max(ends)
    middle = (least + most) / 2

    def if_open_cases_score(assumed: float) -> Interval:
        pairs = zip(scores, outcomes, strict=True)
        values = [assumed if score is None or one.limit == "flash" else score for score, one in pairs]
        return paired_interval([value - middle for value in values], clusters, swing=most - middle)

    low = middle + if_open_cases_score(least).low
    high = middle + if_open_cases_score(most).high
    return Interval(max(low, least), min(high, most))


def _model_score(one: Measured, outcomes: list[Outcome], score: float, interval: Interval) -> ModelScore:
    return ModelScore(
        model=one.model.name,
        source=one.model.model,
        score=score,
        low=min(interval.low, score),
        high=max(interval.high, score),
        unscored=sum(outcome.score is None for outcome in outcomes),
        crashed=sum(outcome.crashed for outcome in outcomes),
        cut_off=sum(outcome.cut_off for outcome in outcomes),
        cost_usd=one.cost_usd,
        seconds=one.seconds,
        latency_seconds=median(one.latencies) if one.latencies else None,
        input_tokens=one.input_tokens,
        output_tokens=one.output_tokens,
        is_api=bool(one.model.api),
    )


def _pair(a: Measured, b: Measured, between: VerdictBetween) -> ModelPair:
    """The checks are of the one that is ahead, so that the order in which they were named hides nothing."""
    verdict = between(a, b)
    leader, lead = (a, between(b, a)) if verdict.result == "worse" else (b, verdict)
    # Neither model is "before training", and the evaluation's own caveats have each one's counts.
    counts = {name: value for name, value in lead if isinstance(value, Counts)}
    summed = lead.model_copy(update={name: Counts(after=one.before + one.after) for name, one in counts.items()})
    uncounted = lead.model_copy(update=dict.fromkeys(counts))
    return ModelPair(
        a=a.model.name,
        b=b.model.name,
        gain=verdict.gain,
        low=verdict.low,
        high=verdict.high,
        result=verdict.result,
        label=verdict.result + summed.label.removeprefix(lead.result),
        caveats=[f"{leader.model.name}: {caveat}" for caveat in uncounted.caveats],
        regressions=[f"{leader.model.name}: {regression}" for regression in lead.regressions],
    )


def _caveats(name: str, outcomes: list[Outcome]) -> Iterator[str]:
    allowed_for = "the intervals hold however they would have gone"
    if unscored := [one for one in outcomes if one.score is None]:
        cause = (unscored[0].error or "it has no score").strip().splitlines()[-1][:300]
        yield f"{name}: {counted(len(unscored), 'case')} could not be scored; {allowed_for}. The first: {cause}"
    if count := sum(one.limit == "flash" for one in outcomes):
        yield f"{name}: {counted(count, 'answer')} had not ended at Flash's limit; {allowed_for}"
    if count := sum(one.crashed for one in outcomes):
        yield f"{name}: {counted(count, 'answer')} made the scorer fail, and got the lowest score"
    if count := sum(one.limit == "user" for one in outcomes):
        yield f"{name}: {counted(count, 'answer')} met the spec's limit or the model's, and counted as cut off there"
