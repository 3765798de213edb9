"""Builds the backend, the algorithm and the evaluator for the machine at hand, and says in the log what it chose."""

from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from flash.chat.grammar import Grammar
from flash.chat.renderer import Renderer
from flash.chat.teacher_tokens import Translator
from flash.core.ids import derive_seed
from flash.core.profile import Profile
from flash.data.prepare import PreparedData
from flash.data.statistics import make_profile
from flash.data.task import Task
from flash.engine.backend import Backend
from flash.engine.distributed.executor import ONE_PROCESS, Executor
from flash.engine.forward.base import Forward
from flash.engine.forward.selection import can_fuse, make_forward, why_not_packed
from flash.engine.model.long_rope import needs_long_rope, pin_long_rope
from flash.engine.model.policy import Policy
from flash.engine.sampling.base import Sampler
from flash.engine.sampling.stop_sequences import NO_STOPS, StopSequences
from flash.engine.sampling.transformers_sampler import TransformersSampler
from flash.engine.sampling.vllm.sampler import VllmSampler
from flash.plan.quantization import with_adapted_head
from flash.plan.work import MOST_SEQUENCES, Plan, Work
from flash.spec.schema import LoopWeighting, RunSpec
from flash.train.algorithms.base import AlgorithmContext, PreferenceContext
from flash.train.evaluation.evaluator import Evaluator
from flash.train.evaluation.preferences import PairScorer
from flash.train.planning import make_plan
from flash.train.reference_model import RowLogprobs
from flash.train.reporter import Reporter
from flash.train.rollouts.answer_limits import AnswerLimits
from flash.train.rollouts.generator import RolloutGenerator
from flash.train.teachers.base import LocalTeacher, Teacher
from flash.train.trainer import Trainer


class TeacherModel(NamedTuple):
    """A loaded teacher. It becomes a `LocalTeacher` once the Plan, which counts its memory, is made."""

    policy: Policy
    translator: Translator | None = None


class Components(NamedTuple):
    """The parts of a run that compute."""

    backend: Backend
    trainer: Trainer
    evaluator: Evaluator
    rollouts: RolloutGenerator | None


class Engine(NamedTuple):
    """The parts that are slow to make, which a sweep's trials share. The backend has the sampler, if one is needed."""

    backend: Backend
    teacher: Teacher | None
    profile: Profile


def assemble(
    spec: RunSpec,
    data: PreparedData,
    task: Task,
    renderer: Renderer,
    policy: Policy,
    teacher: TeacherModel | Teacher | None,
    reporter: Reporter,
) -> Components:
    """Those of a new run in one process, as the benchmarks take them."""
    engine = open_engine(
        spec, data, task, renderer, policy, teacher, reporter, first_step=1, shrink=0, executor=ONE_PROCESS
    )
    return components_on(engine, spec, data, task, renderer, reporter, None, None)


def open_engine(
    spec: RunSpec,
    data: PreparedData,
    task: Task,
    renderer: Renderer,
    policy: Policy,
    teacher: TeacherModel | Teacher | None,
    reporter: Reporter,
    *,
    first_step: int,
    shrink: int,
    executor: Executor,
) -> Engine:
    """`shrink` counts the attempts that ran out of memory."""
    teacher_shape = teacher.policy.shape if isinstance(teacher, TeacherModel) else None
    shape = with_adapted_head(policy.shape) if policy.adapts_head else policy.shape
    profile = make_profile(data, renderer.positions, task.multi_turn, shape, teacher_shape)
    profile = profile.model_copy(update={"adapter_parameters": sum(x.numel() for x in policy.trainable().values())})
    plan = make_plan(spec, profile, policy, executor.size, executor.sharded, shrink, executor.nodes)

    backend = Backend(executor.make(_forward, policy, plan, reporter, spec.train.loop_weighting), executor)
    reporter.info(_describe(backend.model))
    if obstacle := why_not_packed(policy):
        reporter.warn(f"training takes one sequence at a time, which is slow: {obstacle}")
    if isinstance(teacher, TeacherModel):
        model = executor.make(_forward, teacher.policy, plan, reporter, None)
        if obstacle := why_not_packed(teacher.policy):
            reporter.warn(f"the teacher reads one sequence at a time, which is slow: {obstacle}")
        teacher = LocalTeacher(Backend(model, executor), teacher.translator)

    if spec.has_rollouts or profile.sampled_cases:
        backend.sampler = open_sampler(spec, backend, renderer, profile, first_step, reporter)
    return Engine(backend, teacher, profile)


def components_on(
    engine: Engine,
    spec: RunSpec,
    data: PreparedData,
    task: Task,
    renderer: Renderer,
    reporter: Reporter,
    starting_adapter: Path | None,
    reference_logprobs: RowLogprobs | None,
) -> Components:
    """The parts that hold a run's hyperparameters."""
    backend, teacher, profile = engine
    rollouts = None
    if backend.sampler:
        most_turns = MOST_SEQUENCES * (1 if backend.executor.sharded else backend.executor.size)
        rollouts = RolloutGenerator(backend.sampler, renderer, task, reporter, profile.longest, most_turns)

    preferences = None
    pairs = None
    if spec.info.preferences:
        reference = backend.reference_model(starting_adapter)
        known = reference_logprobs if Work(spec, profile).epochs > 1 else None
        preferences = PreferenceContext(reference, known, data.rows, profile.longest)
        pairs = PairScorer(backend, reference, profile.longest)

    context = AlgorithmContext(spec.train, backend, rollouts, teacher, starting_adapter, preferences)
    algorithm = resolve_name(spec.info.implementation).build(context)
    limits = AnswerLimits.of(spec, profile, renderer.positions, on_cpu=backend.policy.device.type == "cpu")
    evaluator = Evaluator(spec, data, limits, backend, teacher, rollouts, reporter, pairs)
    trainer = Trainer(spec, data.steps, backend, algorithm, reporter, rollouts)
    return Components(backend, trainer, evaluator, rollouts)


def _forward(policy: Policy, plan: Plan, reporter: Reporter, loop_weighting: LoopWeighting | None) -> Forward:
    return make_forward(policy, plan, reporter.tick, loop_weighting)


def _describe(forward: Forward) -> str:
    plan = forward.plan
    shape = forward.policy.shape
    notes = ["one sequence at a time"]
    if forward.packs:
        notes = [f"sequence packing (up to {plan.pack_tokens:,} tokens, shared prefixes computed once)"]
        notes.append("chunked log-probs")
        if not shape.packs:
            notes.append("an unlisted architecture that passed the packing check")
        if forward.policy.device.type == "cuda" and shape.compiles and (shape.traceable or can_fuse(forward.policy)):
            compiled = "fused layers" if can_fuse(forward.policy) else "compiled layers"
            notes.append(compiled if plan.compile else "layers not compiled (FLASH_COMPILE=1 compiles them)")
    if shape.loops > 1:
        notes.append(f"{shape.loops} loops, with credit for {'each' if forward.loop_weights else 'the last'}")
    if plan.graph_tokens:
        notes.append(f"CUDA graphs (up to {plan.graph_tokens:,} tokens)")
    if plan.fp8:
        notes.append("the base's products in fp8 while training")
    if shape.quantization != "none":
        notes.append("a base in 4 bits" if shape.in_4_bits else f"a base dequantized from {shape.quantization.upper()}")
    if plan.recompute:
        notes.append("gradient checkpointing")
    if plan.offload:
        notes.append("activations offloaded to host memory")
    return "Trainer: " + ", ".join(notes)


def open_sampler(
    spec: RunSpec, backend: Backend, renderer: Renderer, profile: Profile, first_step: int, reporter: Reporter
) -> Sampler:
    """vLLM where it can run, and else transformers, with the spec's stop sequences and grammar."""
    train = spec.train
    stops = StopSequences(renderer.tokenizer, train.stop_sequences) if train.stop_sequences else NO_STOPS
    grammar = None
    if train.structured_outputs:
        grammar = Grammar(train.structured_outputs, renderer.tokenizer, renderer.end_tokens, *renderer.turn_form)
        grammar.check()
    seed = derive_seed(spec.seed, "sampler", first_step)
    settings = _SamplerSettings(
        renderer.end_tokens, stops, grammar, backend.model.plan, profile, seed, spec.has_rollouts
    )
    return backend.executor.sampler(backend.policy, _sampler, settings, reporter, backend.executor)


class _SamplerSettings(NamedTuple):
    end_tokens: Collection[int]
    stops: StopSequences
    grammar: Grammar | None
    plan: Plan
    profile: Profile
    seed: int
    has_rollouts: bool


def _sampler(policy: Policy, settings: _SamplerSettings, reporter: Reporter, executor: Executor) -> Sampler:
    """On each rank."""
    end_tokens, stops, grammar, plan, profile, seed, has_rollouts = settings
    if has_rollouts and needs_long_rope(policy.model, profile.longest_sampled):
        pin_long_rope(policy.model)
        reporter.info("LongRoPE: every sequence gets the long frequencies, since some may outgrow the original context")
    if policy.device.type == "cpu" or plan.one_copy or not profile.model.vllm:
        why = ", since vLLM's copy of the weights has no room" if plan.one_copy else ""
        reporter.info(f"Sampler: transformers, batched with a KV cache{why}")
        return TransformersSampler(policy, end_tokens, plan.cache_tokens, reporter.tick, stops, grammar)
    where = "on each GPU" if executor.size > 1 else "on the same GPU"
    if executor.sharded:
        where = "with tensor parallelism"
    elif executor.rank:  # With the same seed, two GPUs would give the same answers to the same prompt.
        seed = derive_seed(seed, "rank", executor.rank)
    sleeps = ", in sleep mode (its memory freed) while the trainer works" if plan.sleep else ""
    reporter.info(f"Sampler: vLLM {where}, with a KV cache of {plan.cache_tokens:,} tokens{sleeps}")
    reporter.progress("starting vLLM")
    split = executor.size if executor.sharded else 1
    return VllmSampler(policy, end_tokens, plan, profile.longest_sampled, seed, split, stops, grammar, profile.images)
