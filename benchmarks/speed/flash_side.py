"""A workload through Flash's own training loop, with its callbacks, its audit's record and its metrics."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.common.attempts import DEVICE, CountingSampler, attempt, lay_out
from benchmarks.common.random_model import SHAPES
from benchmarks.speed.case import Case
from benchmarks.speed.clock import Clock
from benchmarks.speed.specs import write_task
from benchmarks.speed.workloads import Workload
from flash.core.machines import Offer
from flash.data.statistics import make_profile
from flash.data.task import Task
from flash.engine.sampling.base import Completion, Sampler, SampleRequest
from flash.plan.gpus import MEASURED, identify
from flash.plan.memory import GIB
from flash.plan.model_shapes import shape_of
from flash.plan.quote import make_quote
from flash.spec.loading import load_spec
from flash.train.callbacks.base import Callback, TrainingRun
from flash.train.trainer import StepResult


class SetLengths(CountingSampler):
    """A random model hardly ever ends a turn, so each completion's length is set, and counts as its natural end.

    The nth prompt to arrive gets the lengths of the peers' nth group. A turn that was paused keeps its length.
    """

    def __init__(self, sampler: Sampler, workload: Workload) -> None:
        super().__init__(sampler)
        self._size = workload.group
        self._lengths: Iterator[int] = (length for step in count() for length in workload.lengths(step))
        self._left_by_prompt: dict[int, list[int]] = {}
        self._by_turn: dict[tuple[int, int], int] = {}
        self._by_key: dict[int, int] = {}

    def add(self, key: int, request: SampleRequest) -> None:
        prompt = hash(tuple(request.prompt))
        if (prompt, request.seed) not in self._by_turn:
            left = self._left_by_prompt.setdefault(prompt, [])
            if not left:
                left += islice(self._lengths, self._size)
            self._by_turn[prompt, request.seed] = left.pop(0)
        self._by_key[key] = self._by_turn[prompt, request.seed]
        super().add(key, replace(request, max_tokens=self._by_key[key]))

    def step(self) -> dict[int, Completion]:
        return self._ended_by_length(super().step())

    def pause(self) -> dict[int, Completion]:
        return self._ended_by_length(super().pause())

    def _ended_by_length(self, turns: dict[int, Completion]) -> dict[int, Completion]:
        return {
            key: replace(turn, cut_off=turn.cut_off and len(turn.tokens) < self._by_key[key])
            for key, turn in turns.items()
        }


class _Ticks(Callback):
    """The last of a run's callbacks."""

    def __init__(self, clock: Clock, sampler: SetLengths | None, workload: Workload) -> None:
        self._clock = clock
        self._untrained = workload.group * (workload.prompt or 1)  # Of a row's tokens. SFT's first has no target.
        self._sampler = sampler

    def on_log(self, result: StepResult) -> None:
        print(result.metrics)
        if not self._sampler:
            return self._clock.tick(int(result.metrics["tokens"] or 0) - result.rows * self._untrained)
        sampled, self._sampler.tokens = self._sampler.tokens, 0
        trained = sum(len(turn.completion.tokens) for episode in result.episodes for turn in episode.turns)
        self._clock.tick(trained, sampled)


def train(case: Case, folder: Path, clock: Clock, result: dict[str, Any]) -> None:
    """Until the clock ends it."""
    if case.compile:
        os.environ.setdefault("FLASH_COMPILE", "1")

    def watch(run: TrainingRun, task: Task) -> None:
        sampler: Any = None
        if run.spec.has_rollouts and (rollouts := run.components.rollouts):
            rollouts.sampler = sampler = SetLengths(rollouts.sampler, case.workload)
        if run.spec.train.max_off_policy_steps:
            clock.timed = case.workload.uneven_steps
        run.callbacks.extend([_Ticks(clock, sampler, case.workload)])
        result.update(_settings(run), **_quoted(case, run, task))

    spec = load_spec(write_task(case.workload, case.models, folder), overrides=case.overrides)
    attempt(lay_out(folder, spec), watch)


def _settings(run: TrainingRun) -> dict[str, Any]:
    backend = run.components.backend
    train = run.spec.train.model_dump()
    return {
        "precision": train.get("precision") or "bf16",
        "max_off_policy_steps": (run.spec.train.max_off_policy_steps or 0) if run.spec.has_rollouts else "-",
        "trained_parameters": sum(weight.numel() for weight in backend.policy.trainable().values()),
        "plan": asdict(backend.model.plan),
    }


def _quoted(case: Case, run: TrainingRun, task: Task) -> dict[str, Any]:
    """What `flash train --cost` says, with the spec and the profile that it follows from. A CPU has the H100's."""
    gpu = identify(torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1] / GIB) if DEVICE == "cuda" else MEASURED
    if not gpu:
        return {}
    teacher = shape_of(SHAPES[case.workload.teacher]) if case.workload.teacher else None
    profile = make_profile(
        run.data, run.renderer.positions, task.multi_turn, run.components.backend.policy.shape, teacher
    )
    offer = Offer(provider="local", gpu=gpu.name, count=1, memory_gib=case.workload.gpu_gib or gpu.memory_gib)
    quote = make_quote(run.spec, profile, [offer])
    inputs = {"spec": run.spec.to_tables(), "profile": profile.model_dump(mode="json")}
    return {"quoted_seconds": quote.step_seconds, "planned_gib": quote.memory_gib, "quoted_for": inputs}
