"""Builds a run's parts for the machine at hand."""

from dataclasses import dataclass
from pathlib import Path

import torch

from flash.chat.renderer import Renderer
from flash.chat.vocabulary import Translator
from flash.core.errors import InputError
from flash.core.ids import derive_seed
from flash.core.machines import Device
from flash.data.prepare import PreparedData
from flash.data.statistics import make_profile
from flash.data.task import Task
from flash.engine.backend import ALONE, Crew
from flash.engine.forward.reference_policy import ReferencePolicy
from flash.engine.model.policy import Policy
from flash.spec.schema import RunSpec
from flash.train.algorithms import Algorithm
from flash.train.algorithms.grpo import Grpo
from flash.train.algorithms.opd import Opd
from flash.train.algorithms.sft import Sft
from flash.train.components import open_forward, open_sampler, open_teacher
from flash.train.evaluation.answer_limits import AnswerLimits
from flash.train.evaluation.evaluator import Evaluator
from flash.train.planning import make_plan
from flash.train.reporter import Reporter
from flash.train.rollouts.generator import RolloutGenerator
from flash.train.teachers.api.teacher import ApiTeacher
from flash.train.trainer import Trainer


@dataclass(frozen=True)
class Parts:
    trainer: Trainer
    evaluator: Evaluator
    rollouts: RolloutGenerator | None


def require_device(device: Device) -> str:
    """A description of the device. A run that was placed on a GPU never moves to the CPU."""
    if device == "cpu":
        return f"CPU, {torch.get_num_threads()} threads, fp32"
    advice = "install Flash with its `gpu` extra, or set FLASH_DEVICE=cpu to train on the CPU"
    if not torch.cuda.is_available():
        raise InputError(f"this run was placed on a GPU, but torch {torch.__version__} cannot use one; {advice}")
    if torch.cuda.get_device_capability() < (8, 0):
        raise InputError(f"{torch.cuda.get_device_name()} has no bf16; use an Ampere or later GPU, or FLASH_DEVICE=cpu")
    return f"{torch.cuda.get_device_name()}, bf16"


def assemble(
    spec: RunSpec,
    data: PreparedData,
    task: Task,
    renderer: Renderer,
    policy: Policy,
    teacher: Policy | ApiTeacher | None,
    reporter: Reporter,
    first_step: int = 1,
    shrink: int = 0,
    crew: Crew = ALONE,
    starting_adapter: Path | None = None,
    translator: Translator | None = None,
) -> Parts:
    teacher_shape = teacher.shape if isinstance(teacher, Policy) else None
    profile = make_profile(data, renderer.positions, task.multi_turn, policy.shape, teacher_shape)
    profile = profile.model_copy(update={"adapter_parameters": sum(x.numel() for x in policy.trainable().values())})
    plan = make_plan(spec, profile, policy, crew.size, crew.sharded, shrink)
    forward = open_forward(spec, policy, plan, reporter, crew)
    teaching = open_teacher(teacher, plan, reporter, crew) if isinstance(teacher, Policy) else teacher
    rollouts = None
    if spec.has_rollouts or profile.sampled_cases:
        seed = derive_seed(spec.seed, "sampler", first_step)
        sampler = open_sampler(spec, policy, renderer, plan, profile, seed, reporter, crew)
        rollouts = RolloutGenerator(sampler, renderer, task, reporter, profile.longest)

    algorithm: Algorithm = Sft()
    if rollouts and teaching:
        algorithm = Opd(spec.train, rollouts, teaching, crew, translator, forward)
    elif rollouts and spec.has_rollouts:
        start = crew.make(ReferencePolicy, forward, starting_adapter) if spec.train.kl_penalty_coef else None
        algorithm = Grpo(spec.train, rollouts, forward, start, crew)
    limits = AnswerLimits.of(spec, profile, renderer.positions, on_cpu=policy.device.type == "cpu")
    evaluator = Evaluator(spec, data, limits, forward, teaching, rollouts, reporter, crew, translator)
    return Parts(Trainer(spec, data.steps, forward, algorithm, reporter, crew), evaluator, rollouts)
