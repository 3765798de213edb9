"""A whole run's seconds, from the machine's start to the last upload."""

import math
from dataclasses import dataclass

from flash.core.profile import Profile
from flash.plan.gpus import Gpu
from flash.plan.judge_api import held_out_judging_seconds, step_judging_seconds
from flash.plan.model_shapes import adapter_parameters
from flash.plan.teacher_api import teacher_scored_cases, waiting_seconds
from flash.plan.throughput import NETWORK_RATE, sampling_seconds, scoring_seconds, step_seconds, teacher_seconds
from flash.plan.work import Plan, Work
from flash.spec.jobs import InferenceSpec, JobSpec, PredictionSpec
from flash.spec.schema import RunSpec, TrainSpec
from flash.spec.sweep import SweepSpec

# Assumed of a rented machine: its boot with the image's download, and its network in bytes a second.
BOOT_SECONDS = 300
DOWNLOAD_RATE = 200e6
UPLOAD_RATE = 50e6
IMAGE_GB = 40
# Measured, with nothing cached.
IMPORT_SECONDS = 10
SAMPLER_START_SECONDS = 20
COMPILE_SECONDS = {"eager": 0, "compiled": 30, "fused": 9}
DISK_RATE = 1e9
COPY_RATE = 2e9
TOKENIZING_RATE = 300_000


@dataclass(frozen=True)
class Timeline:
    """In seconds. More GPUs divide only the steps and the evaluation."""

    setup: float
    training: float
    evaluation: float
    teacher: float
    judge: float
    saves: float

    @property
    def total(self) -> float:
        return self.setup + self.training + self.evaluation + self.teacher + self.judge + self.saves


def timeline(work: Work, plan: Plan, gpu: Gpu, rented: bool, from_step: int = 0) -> Timeline:
    """The seconds of each part of a run, or of what is left after `from_step`."""
    profile = work.profile
    train = work.spec.train
    left = max(0, work.steps - from_step)
    # An epoch's last step may be short.
    full_steps = left * max(1, profile.rows.count) / (math.ceil(max(1, profile.rows.count) / work.rows) * work.rows)
    if train.dynamic_sampling:
        full_steps = left
    per_byte = 1 / DISK_RATE + rented / DOWNLOAD_RATE
    setup: float = BOOT_SECONDS * rented + IMPORT_SECONDS + COMPILE_SECONDS[work.layers(plan)]
    setup += 2 * work.model.parameters * per_byte + profile.rows.count * profile.rows.tokens / TOKENIZING_RATE
    setup += (SAMPLER_START_SECONDS + 2 * work.model.parameters / DISK_RATE) * work.under(plan).needs_vllm
    if isinstance(work.spec, InferenceSpec):  # Each model is loaded by a process of its own, and answers once.
        boot = BOOT_SECONDS * rented
        models = len(work.spec.local_models)
        answering = models * evaluation_seconds(work, plan, gpu)
        judging = len(work.spec.models) * held_out_judging_seconds(work)
        setup = boot + max(1, models) * (setup - boot)
        return Timeline(setup=setup, training=0, evaluation=answering, teacher=0, judge=judging, saves=0)
    if work.sharded and work.nodes > 1:  # Rank 0 reads the weights, and sends them to the other machines.
        setup += 2 * sum(shape.parameters for shape in (work.model, profile.teacher) if shape) / NETWORK_RATE
    teaching = teacher_seconds(work, plan, gpu)
    loading = 2 * profile.teacher.parameters * per_byte if profile.teacher else 0
    saves = len(train.save_at_steps or ()) or left // train.save_every
    passes = work.held_out_passes(from_step)
    return Timeline(
        setup=setup,
        training=full_steps * (step_seconds(work, plan, gpu) - teaching),
        evaluation=passes * evaluation_seconds(work, plan, gpu),
        teacher=full_steps * (teaching + waiting_seconds(work, work.sequences)) + loading,
        judge=full_steps * step_judging_seconds(work) + passes * held_out_judging_seconds(work),
        # A checkpoint is written and uploaded while training goes on, except the last.
        # At a sweep's rung, the machine waits until one is written, copied and read again.
        saves=12 * work.adapter * (saves / COPY_RATE + (1 + 3 * work.rung_visits) / DISK_RATE + rented / UPLOAD_RATE),
    )


def evaluation_seconds(work: Work, plan: Plan, gpu: Gpu) -> float:
    """Going through the held-out cases once."""
    profile = work.profile
    cases = profile.cases
    seconds = 0.0
    if profile.sampled_cases:
        seconds += sampling_seconds(work, plan, gpu, profile.sampled_cases, 1, cases.tokens)
    if work.spec.info.preferences:  # The reference model scores them too, the first of the two times.
        seconds += 1.5 * scoring_seconds(work, plan, gpu, work.model, cases, 0) if cases.count else 0
    elif cases.count and not work.spec.has_reward and not isinstance(work.spec, PredictionSpec):
        models = filter(None, (work.model, profile.teacher))
        seconds += sum(scoring_seconds(work, plan, gpu, shape, cases, work.answer) for shape in models)
    return seconds + waiting_seconds(work, teacher_scored_cases(work))


def disk_gb(spec: JobSpec, profile: Profile | None) -> int:
    """The image, the weights with room for what else their repositories hold, and a few checkpoints."""
    if profile is None:
        return IMAGE_GB
    weights = 2 * sum(shape.parameters for shape in (profile.model, profile.teacher) if shape)
    if isinstance(spec, InferenceSpec):
        weights *= len({model.base for model in spec.local_models})
    lora = spec.train if isinstance(spec, RunSpec) else TrainSpec(lora_rank=spec.max_lora_rank)
    adapter = profile.adapter_parameters or adapter_parameters(profile.model, lora)
    checkpoints = 4 + (2 * len(spec.points) if isinstance(spec, SweepSpec) else 0)  # A trial's latest, and its best.
    return IMAGE_GB + math.ceil((1.25 * weights + checkpoints * 12 * adapter) / 1e9)
