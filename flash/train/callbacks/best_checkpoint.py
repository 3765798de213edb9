"""With `eval_every`, chooses the best checkpoint, on cases that are neither trained on nor the verdict's."""

from statistics import fmean

from pydantic import BaseModel

from flash.core.alerts import Best, is_better
from flash.core.verdict import Case, Outcome
from flash.results.paired_test import paired_test
from flash.train.callbacks.alerts import Alerts
from flash.train.evaluation.evaluator import Evaluator

Scores = list[float | None]


class Standing(BaseModel):
    """It is saved with each checkpoint."""

    start: float | None = None
    best: Best | None = None
    peak_step: int = 0
    peak: Scores = []
    """Each case's score under the best weights so far, which may be those from before training."""


class BestCheckpoint:
    def __init__(self, evaluator: Evaluator, watch: Alerts, standing: Standing) -> None:
        self._evaluator, self._watch, self.standing = evaluator, watch, standing

    def measure(self, step: int) -> float | None:
        """None if most cases could not be scored."""
        standing, metric, scores = self.standing, self._evaluator.data.metric, self._evaluator.score_choosing_cases()
        if (score := _mean(scores)) is None:
            self._evaluator.reporter.warn(f"step {step} has no held-out score: most cases could not be scored")
            return None
        if not step:
            standing.start = score
        elif not standing.best or is_better(metric, score, standing.best.score):
            standing.best = Best(step=step, metric=metric, score=score, start=standing.start, cases=len(scores))
        if (peak := _mean(standing.peak)) is None or is_better(metric, score, peak):
            standing.peak_step, standing.peak = step, scores
            self._watch.peaked()
        elif change := paired_test(metric, [_case(*pair) for pair in zip(standing.peak, scores, strict=False)]):
            self._watch.held_out_compared(step, standing.peak_step, change)
        return score

    def best_at(self, step: int) -> Best | None:
        return best if (best := self.standing.best) and best.step == step else None


def _mean(scores: Scores) -> float | None:
    scored = [score for score in scores if score is not None]
    return fmean(scored) if 2 * len(scored) > len(scores) else None


def _case(before: float | None, after: float | None) -> Case:
    return Case(input="", expected=None, before=Outcome(score=before), after=Outcome(score=after))
