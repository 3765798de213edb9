"""With `eval_every`, chooses the best checkpoint, on cases that are neither trained on nor the verdict's."""

from statistics import fmean

from flash.core.alerts import Best, is_better
from flash.core.verdict import Case, Outcome
from flash.plan.schedule import is_eval_step
from flash.results.paired_test import paired_test
from flash.train.callbacks.base import Callback, TrainingRun
from flash.train.trainer import StepResult


class BestCheckpoint(Callback):
    """Adds the metric `held_out`. The loop saves each step that is the best so far."""

    def __init__(self, run: TrainingRun) -> None:
        self._run = run

    def on_train_begin(self) -> None:
        state = self._run.state
        if self._run.data.choosing and not state.step and not state.standing.peak:  # A sweep's trials share a start.
            self._measure(0)

    def on_step_end(self, result: StepResult) -> None:
        run = self._run
        if is_eval_step(run.spec.train, result.step, run.data.steps):
            result.metrics["held_out"] = self._measure(result.step)
            if run.state.best_now:
                run.best_weights = run.components.backend.policy.copy_of_weights()

    def _measure(self, step: int) -> float | None:
        """None if most cases could not be scored."""
        standing = self._run.state.standing
        metric = self._run.data.metric
        scores = self._run.components.evaluator.score_choosing_cases()
        score = mean_score(scores)
        if score is None:
            self._run.reporter.warn(f"step {step} has no held-out score: most cases could not be scored")
            return None
        if not step:
            standing.start = score
        elif not standing.best or is_better(metric, score, standing.best.score):
            standing.best = Best(step=step, metric=metric, score=score, start=standing.start, cases=len(scores))
        peak = mean_score(standing.peak)
        change = None
        if peak is None or is_better(metric, score, peak):
            standing.peak_step = step
            standing.peak = scores
        else:
            change = paired_test(metric, [_case(*pair) for pair in zip(standing.peak, scores, strict=False)])
        self._run.callbacks.on_evaluate(step, standing.peak_step, change)
        return score


def mean_score(scores: list[float | None]) -> float | None:
    """None unless most cases have a score."""
    scored = [score for score in scores if score is not None]
    return fmean(scored) if 2 * len(scored) > len(scores) else None


def _case(before: float | None, after: float | None) -> Case:
    return Case(input="", expected=None, before=Outcome(score=before), after=Outcome(score=after))
