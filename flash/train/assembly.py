"""Builds a run's parts for the machine at hand, and says in the log what it chose."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from flash.chat.renderer import Renderer
from flash.chat.vocabulary import Translator
from flash.core.errors import InputError
from flash.core.ids import derive_seed
from flash.core.settings import Device
from flash.core.spec import RunSpec
from flash.engine.crew import ALONE, Crew
from flash.engine.forward import Forward, can_fuse, make_forward, why_no_tree
from flash.engine.policy import Policy
from flash.engine.sampler import Sampler
from flash.engine.starting import StartingForward
from flash.engine.stops import NO_STOPS, Stops
from flash.engine.transformers_sampler import TransformersSampler
from flash.engine.vllm_sampler import VllmSampler
from flash.envs.task import Task
from flash.plan.work import Plan
from flash.train.algorithms import Algorithm
from flash.train.algorithms.grpo import Grpo
from flash.train.algorithms.opd import Opd
from flash.train.algorithms.sft import Sft
from flash.train.data import Data
from flash.train.evaluation import Evaluator
from flash.train.planning import make_plan
from flash.train.profiling import make_profile
from flash.train.reporter import Reporter
from flash.train.rollouts import Rollouts
from flash.train.trainer import Trainer


@dataclass(frozen=True)
class Parts:
    trainer: Trainer
    evaluator: Evaluator
    rollouts: Rollouts | None


def require_device(device: Device) -> str:
    """A description of the device. A run that was placed on a GPU never moves to the CPU."""
    if device == "cpu":
        return f"CPU, {torch.get_num_threads()} threads, fp32"
    advice = "install Flash with its `gpu` extra, or set FLASH_DEVICE=cpu to train on the CPU"
    if not torch.cuda.is_available():
        raise InputError(f"this run was placed on a GPU, but torch {torch.__version__} cannot use one; {advice}")
    if torch.cuda.get_device_capability() < (8, 0):
        raise InputError(
            f"{torch.cuda.get_device_name()} has no bf16; use an Ampere or later card, or FLASH_DEVICE=cpu"
        )
    return f"{torch.cuda.get_device_name()}, bf16"


def assemble(
    spec: RunSpec,
    data: Data,
    task: Task,
    renderer: Renderer,
    policy: Policy,
    teacher: Policy | None,
    reporter: Reporter,
    first_step: int = 1,
    shrink: int = 0,
    crew: Crew = ALONE,
    starting_adapter: Path | None = None,
    translator: Translator | None = None,
) -> Parts:
    profile = make_profile(
        spec, data, renderer.positions, task.multi_turn, policy.shape, teacher.shape if teacher else None
    )
    profile = profile.model_copy(update={"adapter_parameters": sum(x.numel() for x in policy.trainable().values())})
    plan = make_plan(spec, profile, policy, crew.size, crew.sharded, shrink)
    forward = crew.make(_forward, policy, plan, reporter)
    reporter.info(_describe(forward))
    teaching = crew.make(_forward, teacher, plan, reporter) if teacher else None
    rollouts = None
    if spec.has_rollouts or profile.sampled_cases:
        seed = derive_seed(spec.seed, "sampler", first_step)
        stops = Stops(renderer.tokenizer, spec.train.stop_sequences) if spec.train.stop_sequences else NO_STOPS
        ends = renderer.end_tokens
        sampler = crew.sampler(policy, _sampler, ends, stops, plan, profile.longest, seed, reporter, crew)
        rollouts = Rollouts(sampler, renderer, task, reporter, profile.longest)

    algorithm: Algorithm = Sft()
    if rollouts and teaching:
        algorithm = Opd(spec.train, rollouts, teaching, crew, translator)
    elif rollouts and spec.has_rollouts:
        start = crew.make(StartingForward, forward, starting_adapter) if spec.train.kl_penalty_coef else None
        algorithm = Grpo(spec.train, rollouts, forward, start, crew)
    evaluator = Evaluator(spec, data, profile.turn_tokens, forward, teaching, rollouts, reporter, crew, translator)
    return Parts(Trainer(spec, data.steps, forward, algorithm, reporter, crew), evaluator, rollouts)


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
