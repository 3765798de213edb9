"""Builds a run's parts for the machine at hand, and says in the log what it chose."""

import math
from dataclasses import dataclass

import psutil
import torch

from flash.chat.renderer import Renderer
from flash.core.errors import InputError
from flash.core.ids import derive_seed
from flash.core.settings import Device, load_settings
from flash.core.spec import RunSpec
from flash.engine.forward import Forward, make_forward, why_no_tree
from flash.engine.policy import Policy
from flash.engine.sampler import Sampler
from flash.engine.transformers_sampler import TransformersSampler
from flash.engine.vllm_sampler import VllmSampler
from flash.envs.task import Task
from flash.plan.fit import Demand, Plan, plan_for_cpu, plan_for_gpu
from flash.train.algorithms import Algorithm
from flash.train.algorithms.grpo import Grpo
from flash.train.algorithms.opd import Opd
from flash.train.algorithms.sft import Sft
from flash.train.data import Data
from flash.train.evaluation import CASES_AT_ONCE, Evaluator, answer_limit
from flash.train.reporter import Reporter
from flash.train.rollouts import Rollouts
from flash.train.trainer import Trainer

# For sizing the sampler's cache, with replies as long as the turns. Longer episodes only wait for room in it.
TYPICAL_TURNS = 3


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
) -> Parts:
    limit = answer_limit(spec, data, renderer)
    demand = _demand(spec, data, limit, task.multi_turn)
    plan = _plan(policy, demand)
    forward = make_forward(policy, plan, reporter.tick)
    reporter.info(_describe(forward))
    teaching = make_forward(teacher, plan, reporter.tick) if teacher else None
    rollouts = None
    if demand.sampled_tokens:
        sampler = _sampler(policy, renderer, plan, demand, derive_seed(spec.seed, "sampler", first_step), reporter)
        rollouts = Rollouts(sampler, renderer, task, reporter, demand.longest)

    algorithm: Algorithm = Sft()
    if rollouts and teaching:
        algorithm = Opd(spec.train, rollouts, teaching)
    elif rollouts and spec.has_rollouts:
        algorithm = Grpo(spec.train, rollouts)
    evaluator = Evaluator(spec, data, limit, forward, teaching, rollouts, reporter)
    return Parts(Trainer(spec, data.steps, forward, algorithm, reporter), evaluator, rollouts)


def _demand(spec: RunSpec, data: Data, turn_tokens: int, multi_turn: bool) -> Demand:
    rows, cases = min(spec.rows_per_step, len(data.rows)), data.sampled_cases
    prompt = max((len(row.prompt) for row in (data.rows + data.cases if spec.has_rollouts else cases)), default=0)
    longest = prompt + turn_tokens
    if prompt and spec.environment.id:  # An environment's code may make an episode longer than its row.
        longest = max(longest, data.context if multi_turn else min(data.context, longest + prompt))
    played = min(longest - prompt, TYPICAL_TURNS * 2 * turn_tokens) if multi_turn else turn_tokens
    answers = spec.train.group_size * played if spec.has_rollouts else 0
    tokens_per_step = math.ceil(rows * (sum(row.tokens for row in data.rows) / len(data.rows) + answers))
    sampled = min(CASES_AT_ONCE["cuda"], len(data.cases if spec.has_rollouts else cases)) * (prompt + played + 16)
    if spec.has_rollouts:
        sampled = max(sampled, rows * (prompt + answers + 32 * spec.train.group_size))
    longest = max([longest, *(len(sample.tokens) for row in data.rows + data.cases for sample in row.samples)])
    return Demand(data.steps, tokens_per_step, longest, sampled)


def _plan(policy: Policy, demand: Demand) -> Plan:
    if policy.device.type == "cpu":
        return plan_for_cpu(policy.shape, demand, psutil.virtual_memory().total)
    torch.cuda.empty_cache()
    # Gradients, Adam's two moments, and the adapter's bf16 copies are still to come.
    reserved = 14 * sum(weight.numel() for weight in policy.trainable().values())
    return plan_for_gpu(policy.shape, demand, torch.cuda.mem_get_info()[0] - reserved, load_settings().compile)


def _describe(forward: Forward) -> str:
    plan, obstacle = forward.plan, why_no_tree(forward.policy)
    if obstacle:
        notes = [f"one sequence at a time, which is slow: {obstacle}"]
    else:
        notes = [f"tree packs of up to {plan.pack_tokens:,} tokens with shared prefixes", "chunked log-probs"]
        if forward.policy.device.type == "cuda":
            notes.append("compiled layers" if plan.compile else "layers not compiled (FLASH_COMPILE=1 compiles them)")
    return "Trainer: " + ", ".join([*notes, *(["activations recomputed"] if plan.recompute else [])])


def _sampler(policy: Policy, renderer: Renderer, plan: Plan, demand: Demand, seed: int, reporter: Reporter) -> Sampler:
    if policy.device.type == "cpu":
        reporter.info("Sampler: transformers, batched with a cache")
        return TransformersSampler(policy, renderer.end_tokens, plan.cache_tokens, reporter.tick)
    reporter.info(f"Sampler: vLLM on the same card, caching {plan.cache_tokens:,} tokens, weights handed over there")
    reporter.progress("starting vLLM")
    return VllmSampler(policy, renderer.end_tokens, plan.cache_tokens, demand.longest, seed)
