"""One attempt at an evaluation: the APIs first, since a fault in one shows at once, and then each local model.

A judge grades all their answers at the end, so that its time is no model's and no change of it can pass for a gain.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from flash.common.caches import rows_of_trainer
from flash.common.importing import gc_paused
from flash.common.model_api.client import CallingRun
from flash.common.model_api.meter import Meter
from flash.common.redaction import masked_record
from flash.common.workspace import Workspace
from flash.core.errors import InputError, ScoringError
from flash.core.evaluation import EvaluatedCase, Evaluation
from flash.core.events import Evaluated
from flash.core.ids import file_digest
from flash.core.machines import Device
from flash.core.provenance import NO_PROVENANCE, read_provenance
from flash.core.states import Reason
from flash.core.verdict import Verdict
from flash.core.wire import CASES_FILE
from flash.core.wording import counted
from flash.data.prepare import PreparedData
from flash.data.prepare_cache import cached_prepare
from flash.data.statistics import answer_limit
from flash.data.task import OTHER_ROWS, Task
from flash.envs.judge.task import JudgedTask
from flash.envs.loading import open_task
from flash.plan.answer_lengths import most_answer_tokens
from flash.plan.inference_jobs import is_unpriced
from flash.results.evaluation import Measured, compare_models
from flash.spec.jobs import EvaluationSpec, ModelSpec
from flash.train.api_calls import connect_judge, models_caller
from flash.train.evaluation.grading import with_grades, without_judge
from flash.train.evaluation.outcomes import scored_outcome
from flash.train.evaluation.verdicts import Verdicts, case_sets, paired_cases
from flash.train.jobs.cases import Cases, choose_cases
from flash.train.jobs.chat_api import ChatApi
from flash.train.jobs.child_process import run_apart
from flash.train.jobs.inputs import JobInputs
from flash.train.reporter import Reporter
from flash.train.rollouts.chat_actor import play_through

# The progress bar moves after each so many turns of the concurrency.
ROUNDS_AT_ONCE = 16


def run_evaluation(workspace: Workspace, device: Device, reporter: Reporter) -> Reason:
    """Scores every model, writes the cases, and tells the worker."""
    inputs = JobInputs(workspace, EvaluationSpec)
    spec = inputs.spec
    secrets = workspace.read_secrets()
    # An environment is given all that this file holds, and an API's key is not for it.
    workspace.write_secrets({name: secrets[name] for name in spec.environment.secret_names if name in secrets})
    meter = Meter(inputs.assignment.purse, workspace.assignment.stat().st_mtime)
    measured: dict[str, Measured] = {}
    with ExitStack() as opened:
        task, cases = opened.enter_context(_opened(inputs, reporter))
        reporter.info(f"Data: {counted(len(cases.data.cases), 'held-out case')}")
        if isinstance(task, JudgedTask):
            connect_judge(task.judge, reporter, meter, should_stop=lambda: False)
        for model in spec.models:
            if model.api:
                key = secrets.get(model.api_key_env or "")
                caller = models_caller(reporter, meter, sum(one.cost_usd or 0 for one in measured.values()))
                measured[model.name] = _score_api(model, key, task, cases.data, caller, reporter)
        if not task.is_judged:
            opened.close()  # An environment's processes make way for those of the next model.
        for model in spec.local_models:
            work = partial(_score_local, workspace, model, device)
            measured[model.name] = work(reporter) if model is spec.local_models[-1] else run_apart(work, reporter)
        if isinstance(task, JudgedTask):
            for name, one in measured.items():
                one.outcomes = with_grades(task, cases.data, one.outcomes, reporter, f"judging {name}")

    in_order = [measured[model.name] for model in spec.models]
    evaluated = _evaluated_cases(cases.data, in_order)
    evaluation = _compare(cases, evaluated, in_order, workspace)
    workspace.verdict.mkdir()
    file = workspace.verdict / CASES_FILE
    lines = (masked_record(case, list(secrets.values())).model_dump_json() + "\n" for case in evaluated)
    file.write_text("".join(lines), encoding="utf-8")
    reporter.send(Evaluated(evaluation=evaluation, files={CASES_FILE: file_digest(file)}))
    return Reason.COMPLETED


@contextmanager
def _opened(inputs: JobInputs[EvaluationSpec], reporter: Reporter) -> Iterator[tuple[Task, Cases]]:
    """Anew for each local model, so that no model meets the state in which another has left the environment."""
    reporter.progress("reading the data")
    workspace = inputs.workspace
    spec = inputs.spec.run_spec
    with closing(open_task(spec, workspace)) as task:
        data = cached_prepare(spec, task, inputs.renderer(spec), workspace, rows_of_trainer(workspace))
        yield task, choose_cases(inputs.spec, task, data, workspace)


def _score_local(workspace: Workspace, model: ModelSpec, device: Device, reporter: Reporter) -> Measured:
    with gc_paused():
        from flash.train.jobs.local_model import score_local  # An evaluation of APIs alone does without it.

    inputs = JobInputs(workspace, EvaluationSpec)
    with _opened(inputs, reporter) as (task, cases), without_judge(task):
        return score_local(inputs, model, task, cases.data, device, reporter)


def _score_api(
    model: ModelSpec, key: str | None, task: Task, data: PreparedData, caller: CallingRun, reporter: Reporter
) -> Measured:
    spec = data.spec
    max_tokens = most_answer_tokens(spec, answer_limit(spec, data, None))
    rows = data.cases
    outcomes = {}
    started = time.monotonic()
    with closing(ChatApi(model, key, max_tokens, caller)) as api, without_judge(task):
        concurrency = api.client.endpoint.concurrency
        for start in range(0, len(rows), ROUNDS_AT_ONCE * concurrency):
            reporter.progress(f"scoring {model.name}", start, len(rows))
            some = rows[start : start + ROUNDS_AT_ONCE * concurrency]
            for episode in play_through(api, task, some, reporter, concurrency):
                outcome = scored_outcome(episode)
                if outcome.cut_off:
                    outcome.limit = "user" if spec.user_set("max_completion_tokens") else "flash"
                outcomes[data.case_ids[episode.row.example.number]] = outcome
    caveats = api.caveats()
    if spec.train.stop_sequences or spec.train.structured_outputs:
        caveats.append("an API is not held to train.stop_sequences or train.structured_outputs")
    return Measured(
        model,
        outcomes,
        seconds=time.monotonic() - started,
        latencies=api.latencies,
        input_tokens=api.input_tokens,
        output_tokens=api.output_tokens,
        cost_usd=None if is_unpriced(model) else api.client.spent_usd,
        caveats=caveats,
    )


def _evaluated_cases(data: PreparedData, measured: Sequence[Measured]) -> list[EvaluatedCase]:
    examples = {data.case_ids[row.example.number]: row.example for row in data.cases}
    if any(one.outcomes.keys() != examples.keys() for one in measured):
        raise InputError(f"the environment {OTHER_ROWS}")
    return [
        EvaluatedCase(
            id=name,
            cluster=data.clusters[example.number],
            input=example.input,
            expected=example.expected,
            suite=example.suite,
            outcomes={one.model.name: one.outcomes[name] for one in measured},
        )
        for name, example in examples.items()
    ]


def _compare(
    cases: Cases, evaluated: list[EvaluatedCase], measured: Sequence[Measured], workspace: Workspace
) -> Evaluation:
    """On the held-out cases or, where there are none, on the first suite. The other suites' are inside it."""
    data = cases.data
    verdicts = Verdicts(data)

    def between(suite: str | None, others: Sequence[str | None], a: Measured, b: Measured) -> Verdict:
        provenance = read_provenance(workspace.adapter(b.model.model)) if b.model.is_checkpoint else NO_PROVENANCE
        verdict = verdicts.on(paired_cases(data, a.outcomes, b.outcomes), suite, others, b.targets, provenance)
        assert verdict
        return verdict

    def on(suite: str | None, others: Sequence[str | None] = ()) -> Evaluation:
        own = [case for case in evaluated if case.suite == suite]
        metric = f"suite {suite}" if suite else data.metric
        return compare_models(metric, own, measured, partial(between, suite, others))

    main, *others = case_sets(data)
    evaluation = on(main, others)
    evaluation.left_out = cases.left_out
    evaluation.caveats += cases.caveats
    evaluation.caveats += [f"{one.model.name}: {caveat}" for one in measured for caveat in one.caveats]
    for suite in others:
        try:
            evaluation.suites.append(on(suite))
        except ScoringError as error:
            evaluation.caveats.append(str(error)[:1000])
    return evaluation
