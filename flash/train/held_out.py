"""Scores the held-out cases under each of a run's adapters that has a verdict: its start, its last and its best."""

from contextlib import suppress

from flash.common.redaction import masked_record
from flash.core.events import Judged, Warned
from flash.core.verdict import Case, Verdict
from flash.core.wire import CASES_FILE
from flash.train.callbacks.base import TrainingRun, Weights
from flash.train.callbacks.provenance import provenance_of
from flash.train.checkpoints.resume_checks import scoring_digest
from flash.train.checkpoints.saver import manifest
from flash.train.evaluation.evaluator import Outcomes, with_crashes_confirmed
from flash.train.evaluation.grading import without_judge
from flash.train.evaluation.judged_start import with_start_judged
from flash.train.evaluation.verdicts import NoVerdictError, paired_cases, verdict_of


def score_before(run: TrainingRun) -> Outcomes:
    """The outcomes from before training, which each checkpoint keeps. A resumed run has them, unless they are void."""
    if _is_start_scored_last(run):
        return {}
    digest = scoring_digest(run.data)
    rollouts = run.components.rollouts
    with without_judge(rollouts.task if rollouts else None):
        before = run.state.before if run.state.step and run.state.scoring == digest else _measure_start(run)
    run.state.before = {name: masked_record(outcome, run.secrets) for name, outcome in before.items()}
    run.state.scoring = digest
    return before


def publish_verdict(run: TrainingRun, before: Outcomes) -> None:
    """Scores the trained model, writes the cases, and tells the worker."""
    try:
        verdict, cases = _judge(run, before)
    except NoVerdictError as error:
        run.reporter.send(Warned(code="no_verdict", step=run.state.step, text=str(error)[:1000], keys=[]))
        return
    folder = run.workspace.verdict
    folder.mkdir()
    lines = (masked_record(case, run.secrets).model_dump_json() + "\n" for case in cases)
    (folder / CASES_FILE).write_text("".join(lines), encoding="utf-8")
    run.callbacks.on_verdict(verdict, folder)
    run.reporter.send(Judged(verdict=verdict, files=manifest(folder)))
    for one in (verdict, *verdict.suites):
        run.reporter.detail(one.summary())


def _judge(run: TrainingRun, before: Outcomes) -> tuple[Verdict, list[Case]]:
    step = run.state.step
    if _is_start_scored_last(run):
        before = _measure_start(run)
    after = _measure(run, "scoring after training", step)
    if run.components.rollouts:
        before = with_crashes_confirmed(run.components.rollouts, run.data, before)
        before = with_start_judged(run.components.rollouts, run.data, before)
    cases = paired_cases(run.data, before, after)
    provenance = provenance_of(run.spec, run.workspace.init)
    verdict = verdict_of(run.data, cases, step, provenance)
    best = run.state.standing.best
    if best and best.step != step and run.best_weights:
        outcomes = _measure_with(run, run.best_weights, "scoring the best checkpoint", best.step)
        of_best = paired_cases(run.data, before, outcomes)
        for case, other in zip(cases, of_best, strict=True):
            case.best = other.after
        with suppress(NoVerdictError):
            verdict.best = verdict_of(run.data, of_best, best.step, provenance)
    return verdict, cases


def _is_start_scored_last(run: TrainingRun) -> bool:
    """The model behind a teacher's URL can change during a run, so both sides are measured against it at one time."""
    return run.data.metric == "kl" and bool(run.spec.train.teacher_url)


def _measure_start(run: TrainingRun) -> Outcomes:
    phase = "scoring before training"
    policy = run.components.backend.policy
    if not run.state.step:
        return _measure(run, phase, 0)
    if run.spec.train.init_from_adapter:
        return _measure_with(run, policy.stored_weights(run.workspace.init), phase, 0)
    no_adapter = {weight: value.zero_() for weight, value in policy.copy_of_weights().items()}
    return _measure_with(run, no_adapter, phase, 0)


def _measure(run: TrainingRun, phase: str, step: int) -> Outcomes:
    if run.data.cases:
        run.callbacks.on_phase_begin(phase, step)
    return run.components.evaluator.measure(phase)


def _measure_with(run: TrainingRun, weights: Weights, phase: str, step: int) -> Outcomes:
    """Under the adapter of an earlier step."""
    policy = run.components.backend.policy
    current = policy.copy_of_weights()
    policy.set_weights(weights)
    outcomes = _measure(run, phase, step)
    policy.set_weights(current)
    return outcomes
