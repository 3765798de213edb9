"""Chooses how a run's models are passed through and sampled, on every rank, and says in the log what it chose."""

from collections.abc import Collection

from flash.chat.grammar import Grammar
from flash.chat.renderer import Renderer
from flash.core.ids import derive_seed
from flash.core.profile import Profile
from flash.engine.backend import Crew
from flash.engine.forward.base import Forward
from flash.engine.forward.selection import can_fuse, make_forward, why_no_tree
from flash.engine.model.policy import Policy
from flash.engine.sampling.base import Sampler
from flash.engine.sampling.stop_sequences import NO_STOPS, StopSequences
from flash.engine.sampling.transformers_sampler import TransformersSampler
from flash.engine.sampling.vllm.sampler import VllmSampler
from flash.plan.work import Plan
from flash.spec.schema import LoopWeighting, RunSpec
from flash.train.reporter import Reporter


def open_forward(spec: RunSpec, policy: Policy, plan: Plan, reporter: Reporter, crew: Crew) -> Forward:
    forward = crew.make(_forward, policy, plan, reporter, spec.train.loop_weighting)
    reporter.info(_describe(forward))
    if obstacle := why_no_tree(policy):
        reporter.warn(f"training takes one sequence at a time, which is slow: {obstacle}")
    return forward


def open_teacher(teacher: Policy, plan: Plan, reporter: Reporter, crew: Crew) -> Forward:
    forward = crew.make(_forward, teacher, plan, reporter, None)
    if obstacle := why_no_tree(teacher):
        reporter.warn(f"the teacher reads one sequence at a time, which is slow: {obstacle}")
    return forward


def open_sampler(
    spec: RunSpec,
    policy: Policy,
    renderer: Renderer,
    plan: Plan,
    profile: Profile,
    seed: int,
    reporter: Reporter,
    crew: Crew,
) -> Sampler:
    train, ends = spec.train, renderer.end_tokens
    stops = StopSequences(renderer.tokenizer, train.stop_sequences) if train.stop_sequences else NO_STOPS
    grammar = train.structured_outputs and Grammar(train.structured_outputs, renderer.tokenizer, ends, spec.thinking)
    if grammar:
        grammar.check()
    return crew.sampler(policy, _sampler, ends, stops, grammar, plan, profile, seed, reporter, crew)


def _forward(policy: Policy, plan: Plan, reporter: Reporter, loop_weighting: LoopWeighting | None) -> Forward:
    return make_forward(policy, plan, reporter.tick, loop_weighting)


def _describe(forward: Forward) -> str:
    plan, shape, notes = forward.plan, forward.policy.shape, ["one sequence at a time"]
    if forward.packs:
        notes = [f"tree packs of up to {plan.pack_tokens:,} tokens with shared prefixes", "chunked log-probs"]
        notes += [] if shape.packs else ["an unlisted architecture that passed the probe"]
        if forward.policy.device.type == "cuda" and shape.compiles:
            compiled = "fused layers" if can_fuse(forward.policy) else "compiled layers"
            notes.append(compiled if plan.compile else "layers not compiled (FLASH_COMPILE=1 compiles them)")
    if shape.loops > 1:
        notes.append(f"{shape.loops} loops, with credit for {'each' if forward.loop_weights else 'the last'}")
    return "Trainer: " + ", ".join([*notes, *(["activations recomputed"] if plan.recompute else [])])


def _sampler(
    policy: Policy,
    end_tokens: Collection[int],
    stops: StopSequences,
    grammar: Grammar | None,
    plan: Plan,
    profile: Profile,
    seed: int,
    reporter: Reporter,
    crew: Crew,
) -> Sampler:
    if policy.device.type == "cpu" or not policy.shape.vllm:
        reporter.info("Sampler: transformers, batched with a cache")
        return TransformersSampler(policy, end_tokens, plan.cache_tokens, reporter.tick, stops, grammar)
    asleep = ", asleep during training" if plan.sleep else ""
    where = "split over the GPUs" if crew.sharded else "on each GPU" if crew.size > 1 else "on the same GPU"
    reporter.info(f"Sampler: vLLM {where}, caching {plan.cache_tokens:,} tokens{asleep}")
    reporter.progress("starting vLLM")
    # With the same seed, two GPUs would give the same answers to the same prompt.
    seed = derive_seed(seed, "rank", crew.rank) if crew.rank and not crew.sharded else seed
    split = crew.size if crew.sharded else 1
    return VllmSampler(policy, end_tokens, plan, profile.longest_sampled, seed, split, stops, grammar, profile.images)
