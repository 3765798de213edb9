"""Chooses how a run's models are passed through and sampled, on every rank, and says in the log what it chose."""

from collections.abc import Collection

from flash.chat.renderer import Renderer
from flash.core.ids import derive_seed
from flash.core.profile import Profile
from flash.core.spec import RunSpec
from flash.engine.crew import Crew
from flash.engine.forward import Forward, can_fuse, make_forward, why_no_tree
from flash.engine.policy import Policy
from flash.engine.sampler import Sampler
from flash.engine.stops import NO_STOPS, Stops
from flash.engine.transformers_sampler import TransformersSampler
from flash.engine.vllm_sampler import VllmSampler
from flash.plan.work import Plan
from flash.train.reporter import Reporter


def open_forward(spec: RunSpec, policy: Policy, plan: Plan, reporter: Reporter, crew: Crew) -> Forward:
    forward = crew.make(_forward, policy, plan, reporter)
    reporter.info(_describe(forward))
    return forward


def open_teacher(teacher: Policy, plan: Plan, reporter: Reporter, crew: Crew) -> Forward:
    return crew.make(_forward, teacher, plan, reporter)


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
    stops = Stops(renderer.tokenizer, spec.train.stop_sequences) if spec.train.stop_sequences else NO_STOPS
    return crew.sampler(policy, _sampler, renderer.end_tokens, stops, plan, profile.longest, seed, reporter, crew)


def _forward(policy: Policy, plan: Plan, reporter: Reporter) -> Forward:
    return make_forward(policy, plan, reporter.tick)


def _describe(forward: Forward) -> str:
    plan, obstacle = forward.plan, why_no_tree(forward.policy)
    if obstacle:
        notes = [f"one sequence at a time, which is slow: {obstacle}"]
    else:
        notes = [f"tree packs of up to {plan.pack_tokens:,} tokens with shared prefixes", "chunked log-probs"]
        if forward.policy.device.type == "cuda":
            compiled = "fused layers" if can_fuse(forward.policy) else "compiled layers"
            notes.append(compiled if plan.compile else "layers not compiled (FLASH_COMPILE=1 compiles them)")
    return "Trainer: " + ", ".join([*notes, *(["activations recomputed"] if plan.recompute else [])])


def _sampler(
    policy: Policy,
    end_tokens: Collection[int],
    stops: Stops,
    plan: Plan,
    longest: int,
    seed: int,
    reporter: Reporter,
    crew: Crew,
) -> Sampler:
    if policy.device.type == "cpu":
        reporter.info("Sampler: transformers, batched with a cache")
        return TransformersSampler(policy, end_tokens, plan.cache_tokens, reporter.tick, stops)
    asleep = ", asleep during training" if plan.sleep else ""
    where = "split over the cards" if crew.sharded else "on each card" if crew.size > 1 else "on the same card"
    reporter.info(f"Sampler: vLLM {where}, caching {plan.cache_tokens:,} tokens{asleep}")
    reporter.progress("starting vLLM")
    if crew.sharded:
        return VllmSampler(policy, end_tokens, plan, longest, seed, split=crew.size, stops=stops)
    # With the same seed, two cards would give the same answers to the same prompt.
    seed = derive_seed(seed, "rank", crew.rank) if crew.rank else seed
    return VllmSampler(policy, end_tokens, plan, longest, seed, stops=stops)
