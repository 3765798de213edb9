"""Scores one of an evaluation's models on this machine, with the verdict's own evaluator."""

import time
from dataclasses import replace
from functools import partial

from flash.chat.renderer import Renderer
from flash.core.audit_record import WeightChecksums
from flash.core.errors import InputError
from flash.core.machines import Device
from flash.core.verdict import Outcome
from flash.data.prepare import PreparedData
from flash.data.statistics import make_profile
from flash.data.tables.rows import Row, RowTable
from flash.data.task import Task
from flash.data.text.task import TextTask
from flash.data.tokenizing import RowEncoder, context_limit
from flash.engine.sampling.base import Completion, Sampler, SampleRequest
from flash.plan.work import MOST_SEQUENCES
from flash.results.evaluation import Measured
from flash.spec.jobs import EvaluationSpec, ModelSpec
from flash.spec.schema import RunSpec
from flash.train.evaluation.evaluator import Evaluator
from flash.train.evaluation.preferences import PairScorer, has_two_prompts
from flash.train.evaluation.verdicts import held_out_targets
from flash.train.jobs.documents import HeldOutDocuments
from flash.train.jobs.inputs import JobInputs
from flash.train.jobs.loading import load_backend
from flash.train.reporter import Reporter
from flash.train.rollouts.answer_limits import AnswerLimits
from flash.train.rollouts.generator import RolloutGenerator


def score_local(
    inputs: JobInputs[EvaluationSpec],
    model: ModelSpec,
    task: Task,
    data: PreparedData,
    device: Device,
    reporter: Reporter,
) -> Measured:
    """`data` has the cases in the tokens of the spec's own model."""
    spec = inputs.spec.with_model(model)
    renderer = inputs.renderer(spec)
    if data.images and not renderer.takes_images:
        raise InputError(f"{model.name} takes no images, and the cases have some")
    own = _in_own_tokens(inputs, model, task, data, renderer)
    profile_for = partial(make_profile, own, renderer.positions, task.multi_turn, teacher=None)
    backend, profile = load_backend(inputs, model, renderer, profile_for, device, reporter)
    measured = Measured(model, outcomes={}, seconds=0)
    rollouts = None
    if backend.sampler:
        sampler = _TimedSampler(backend.sampler, measured)
        rollouts = RolloutGenerator(sampler, renderer, task, reporter, profile.longest, MOST_SEQUENCES)
    pairs = None
    if spec.info.preferences and own.held_out:
        start = inputs.workspace.init if spec.train.init_from_adapter else None
        pairs = PairScorer(backend, backend.reference_model(start), profile.longest)
    limits = AnswerLimits.of(own.spec, profile, renderer.positions, on_cpu=device == "cpu")
    started = time.monotonic()
    outcomes = Evaluator(own.spec, own, limits, backend, None, rollouts, reporter, pairs).measure(
        f"scoring {model.name}"
    )
    measured.seconds = time.monotonic() - started
    unusable = Outcome(score=None, error="it is too long for this model, or its chat template refuses it")
    for number in (row.example.number for row in data.cases):
        measured.outcomes[data.case_ids[number]] = outcomes.get(own.case_ids.get(number, ""), unusable)
    targets = held_out_targets(own)
    measured.targets = {
        data.case_ids[number]: targets[name] for number, name in own.case_ids.items() if name in targets
    }
    return measured


def _in_own_tokens(
    inputs: JobInputs[EvaluationSpec], model: ModelSpec, task: Task, data: PreparedData, renderer: Renderer
) -> PreparedData:
    """`renderer` is the model's."""
    job = inputs.spec
    if (model.base, model.revision, model.chat_template) == (job.model, job.revision, job.chat_template):
        return data
    of_cases = inputs.renderer(job)
    if not data.images and (digest := renderer.digest()) and digest == of_cases.digest():
        return data
    if isinstance(task, TextTask):
        HeldOutDocuments(task, data).require_same_pieces(of_cases, renderer, model.name)
        return data
    if job.info.preferences and any(map(has_two_prompts, data.held_out)):
        cause = "has another chat template or tokenizer than the spec's model, and pairs of two prompts need the same"
        raise InputError(f"{model.name} {cause}; give the spec its `chat_template` and `revision`")
    return _tokenized_again(data, job.with_model(model), renderer, model)


def _tokenized_again(data: PreparedData, spec: RunSpec, renderer: Renderer, model: ModelSpec) -> PreparedData:
    """The same cases in this model's tokens, less those that it cannot read."""
    encoder = RowEncoder(spec, renderer, held_out=True)

    def again(rows: list[Row], needs_answer: bool) -> list[Row]:
        return encoder.rows((row.example for row in rows), len(rows), needs_answer)

    held_out = again(data.held_out, needs_answer=not data.has_reward)
    suites = {name: again(rows, needs_answer=False) for name, rows in data.suites.items()}
    cases = [*held_out, *(row for rows in suites.values() for row in rows)]
    if not cases:
        raise InputError("\n".join([f"{model.name} can read none of the cases", *encoder.drop_warnings("case")]))
    context = context_limit(data.spec, renderer.positions)
    return replace(data, rows=RowTable.of(cases), held_out=held_out, suites=suites, choosing=[], context=context)


class _TimedSampler:
    """A `Sampler` that notes each request's latency and tokens."""

    def __init__(self, sampler: Sampler, measured: Measured) -> None:
        self._sampler = sampler
        self._measured = measured
        self._added_at: dict[int, float] = {}

    @property
    def gathering(self) -> bool:
        return self._sampler.gathering

    def add(self, key: int, request: SampleRequest) -> None:
        self._sampler.add(key, request)
        self._added_at[key] = time.monotonic()
        self._measured.input_tokens += len(request.prompt)

    def step(self) -> dict[int, Completion]:
        ended = self._sampler.step()
        for key, completion in ended.items():
            self._measured.latencies.append(time.monotonic() - self._added_at.pop(key))
            self._measured.output_tokens += len(completion.tokens)
        return ended

    def pause(self) -> dict[int, Completion]:
        return self._sampler.pause()

    def weight_checksums(self, afresh: bool = False) -> list[WeightChecksums]:
        return self._sampler.weight_checksums(afresh)

    def sleep(self) -> None:
        self._sampler.sleep()
