"""Scores the held-out cases under each of a run's adapters that has a verdict: its start, its last and its best."""

from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from flash.common.workspace import Workspace
from flash.core.alerts import Best
from flash.core.verdict import Case, Verdict
from flash.engine.model.policy import Policy
from flash.train.callbacks.audit import Witness
from flash.train.checkpoints.audit_record import Recorder
from flash.train.checkpoints.resume import scoring_digest
from flash.train.checkpoints.state import TrainerState
from flash.train.evaluation.evaluator import Evaluator, Outcomes, with_crashes_confirmed
from flash.train.evaluation.verdicts import NoVerdictError, paired_cases, verdict_of

Weights = dict[Tensor, Tensor]


@dataclass
class HeldOutScoring:
    evaluator: Evaluator
    policy: Policy
    recorder: Recorder
    witness: Witness | None
    best_weights: Weights | None
    """Those of `RUN/best` so far."""

    def before(self, resumed: TrainerState | None, workspace: Workspace) -> Outcomes:
        phase = "scoring before training"
        data = self.evaluator.data
        if not resumed:
            return self._measure(phase)
        if resumed.scoring == scoring_digest(data):
            return resumed.before
        if data.spec.train.init_from_adapter:
            return self._measure_with(self.policy.stored_weights(workspace.init), 0, phase)
        no_adapter = {weight: value.zero_() for weight, value in self.policy.copy_of_weights().items()}
        return self._measure_with(no_adapter, 0, phase)

    def judge(self, before: Outcomes, step: int, best: Best | None) -> tuple[Verdict, list[Case]]:
        data = self.evaluator.data
        after = self._measure("scoring after training")
        if self.evaluator.rollouts:
            before = with_crashes_confirmed(self.evaluator.rollouts, data, before)
        cases = paired_cases(data, before, after)
        verdict = verdict_of(data, cases, step)
        if best and best.step != step and self.best_weights:
            outcomes = self._measure_with(self.best_weights, best.step, "scoring the best checkpoint")
            of_best = paired_cases(data, before, outcomes)
            for case, other in zip(cases, of_best, strict=True):
                case.best = other.after
            with suppress(NoVerdictError):
                verdict.best = verdict_of(data, of_best, best.step)
        return verdict, cases

    def _measure(self, phase: str) -> Outcomes:
        if self.evaluator.data.cases:
            self.recorder.begin(phase)
        return self.evaluator.measure(phase)

    def _measure_with(self, weights: Weights, step: int, phase: str) -> Outcomes:
        """Under the adapter of an earlier step."""
        current = self.policy.copy_of_weights()
        current_step = self.witness.version if self.witness else 0
        self._set_weights(weights, step)
        outcomes = self._measure(phase)
        self._set_weights(current, current_step)
        return outcomes

    def _set_weights(self, weights: Weights, step: int) -> None:
        self.policy.set_weights(weights)
        if self.witness:
            self.witness.version = step
