"""Puts outcomes together into a verdict with all its checks: for a run, and for two models of an evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from flash.core.audit_record import short_digest
from flash.core.errors import FlashError
from flash.core.messages import with_image_labels
from flash.core.provenance import NO_PROVENANCE, Provenance
from flash.core.verdict import PREFERENCE_ACCURACY, Case, Outcome, Targets, Verdict
from flash.data.prepare import PreparedData
from flash.results.paired_test import paired_test, with_crashes_lowest
from flash.results.preference_checks import preference_checks
from flash.train.evaluation.guessing import (
    guessed_preferences,
    loss_of_guessing,
    score_of_a_constant,
    share_of_one_answer,
)


class NoVerdictError(FlashError):
    """Says why there is none."""


def paired_cases(data: PreparedData, before: Mapping[str, Outcome], after: Mapping[str, Outcome]) -> list[Case]:
    """Each held-out case and each suite's, with both its outcomes."""
    cases = []
    for rows in (data.held_out, *data.suites.values()):
        examples = {data.case_ids[row.example.number]: row.example for row in rows}
        cases += with_crashes_lowest(
            [
                Case(
                    id=name,
                    cluster=data.clusters[example.number],
                    input=example.input,
                    prompt=None if after[name].answer is None else list(map(with_image_labels, example.prompt)),
                    expected=example.expected,
                    suite=example.suite,
                    before=before[name],
                    after=after[name],
                )
                for name, example in examples.items()
            ]
        )
    return cases


def case_sets(data: PreparedData) -> list[str | None]:
    """None for the held-out cases, and each suite's name. A verdict is on the first, with the others inside it."""
    return [None, *data.suites] if data.held_out else list(data.suites)


def held_out_targets(data: PreparedData) -> Targets:
    """In the tokens that `data` has."""
    return {data.case_ids[row.example.number]: [sample.targets for sample in row.samples] for row in data.held_out}


def verdict_of(data: PreparedData, cases: list[Case], step: int, provenance: Provenance = NO_PROVENANCE) -> Verdict:
    """A run's, on the weights of `step`."""
    if not data.cases:
        raise NoVerdictError("too few rows could be held out whole; add unrelated rows, or an eval_dataset")
    main, *others = case_sets(data)
    verdict = Verdicts(data).on(cases, main, others, held_out_targets(data), provenance)
    if verdict is None:
        errors = [one.error for case in cases if case.suite == main for one in (case.before, case.after) if one.error]
        cause = f". The last failure: {errors[-1].strip().splitlines()[-1]}" if errors else ""
        raise NoVerdictError(f"fewer than two held-out cases could be scored both before and after training{cause}")
    verdict.step = step
    return verdict


@dataclass
class Verdicts:
    """Gives verdicts on the cases of `data`."""

    data: PreparedData

    def on(
        self,
        cases: Sequence[Case],
        main: str | None,
        suites: Sequence[str | None],
        targets: Targets,
        provenance: Provenance,
    ) -> Verdict | None:
        """None if too few of `main` were scored. `targets` and `provenance` are those of the model `after`."""
        verdict = self._on_one_set(cases, main, targets)
        if verdict is None:
            return None
        judge = self.data.spec.environment.judge
        verdict.trained_on_judge = bool(judge and judge.model in provenance.judges and not verdict.preferences)
        verdict.outside_start = provenance.outside_start
        of_suites = {str(name): self._on_one_set(cases, name, targets) for name in suites}
        verdict.suites = [suite for suite in of_suites.values() if suite]
        verdict.unjudged_suites = [name for name, suite in of_suites.items() if not suite]
        return verdict

    def _on_one_set(self, every_case: Sequence[Case], suite: str | None, targets: Targets) -> Verdict | None:
        cases = [case for case in every_case if case.suite == suite]
        metric = f"suite {suite}" if suite else self.data.metric
        verdict = paired_test(metric, cases, self._basis(metric, targets))
        if verdict is None:
            return None
        environment = self.data.spec.environment
        if metric == PREFERENCE_ACCURACY:
            verdict.preferences = preference_checks(cases, self._guessed)
            verdict.constant = fmean(self._guessed.values()) if self._guessed else None
        elif metric == "loss":
            verdict.constant = loss_of_guessing(cases, targets)
        elif metric != "kl":
            verdict.one_answer = share_of_one_answer(cases)
            if environment.reward and not environment.judge:
                verdict.constant = score_of_a_constant(cases)
        return verdict

    @cached_property
    def _guessed(self) -> dict[str, float]:
        return guessed_preferences(self.data)

    def _basis(self, metric: str, targets: Targets) -> str:
        """What the scores depend on, beside the cases and the trained weights."""
        spec = self.data.spec
        train = spec.train
        if metric == "kl":  # A distance from one teacher, over the tokens that the student samples.
            return repr([spec.model, train.teacher_model, spec.thinking, train.temperature])
        if metric not in ("loss", PREFERENCE_ACCURACY):
            return self.data.scorer
        tokens = short_digest(repr(sorted(targets.items())).encode())
        reference_model = [train.init_from_adapter, train.quantization or "none"] if spec.info.preferences else []
        return repr([spec.model, tokens, *reference_model])
