"""A workload through the product's own parts: `prepare`, `assemble` and `Trainer.step`."""

import os
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.random_model import words
from benchmarks.workloads import LORA_RANK, Step, Workload
from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.core.audit_record import WeightChecksums
from flash.core.profile import Profile
from flash.data.location import SourceLocation
from flash.data.prepare import PreparedData, prepare
from flash.data.statistics import make_profile
from flash.data.task import EpisodeSession, Example, Score
from flash.engine.model.policy import Policy
from flash.engine.sampling.base import Completion, Sampler, SampleRequest
from flash.envs.dataset_task import DatasetTask
from flash.spec.schema import RunSpec
from flash.spec.validation import parse_spec
from flash.train.components import Components, TeacherModel, assemble
from flash.train.reporter import Reporter


class RandomTask(DatasetTask):
    """Rewards are random, so that every group has signal."""

    def __init__(self, spec: RunSpec, workload: Workload, steps: int) -> None:
        super().__init__(spec.environment, [Path("random")], [], not spec.has_rollouts)
        rows = [row for step in range(steps) for row in workload.token_rows(step)]
        self._examples = [_example(number, row, not spec.has_rollouts) for number, row in enumerate(rows)]

    def read(self) -> Iterator[Example]:
        return iter(self._examples)

    def score(self, sessions: Sequence[EpisodeSession]) -> list[Score]:
        return [Score(random.random()) for _ in sessions]


class SetLengths:
    """A random model hardly ever ends a turn, so each completion's length is set, and counts as its natural end."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.lengths: Sequence[int] = ()

    @property
    def gathering(self) -> bool:
        return self._sampler.gathering

    def add(self, key: int, request: SampleRequest) -> None:
        self._sampler.add(key, replace(request, max_tokens=self.lengths[key]))

    def step(self) -> dict[int, Completion]:
        return {key: replace(completion, cut_off=False) for key, completion in self._sampler.step().items()}

    def weight_checksums(self, afresh: bool = False) -> list[WeightChecksums]:
        return self._sampler.weight_checksums(afresh)

    def sleep(self) -> None:
        self._sampler.sleep()


class Bench(NamedTuple):
    spec: RunSpec
    data: PreparedData
    profile: Profile
    parts: Components


def measure(workload: Workload, models: Path, steps: int) -> list[Step]:
    os.environ.setdefault("FLASH_COMPILE", "1")  # As a run of real length would choose.
    return run_steps(workload, set_up(workload, models, steps, steps), steps)


def set_up(workload: Workload, models: Path, steps: int, planned_steps: int) -> Bench:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    spec = _spec(workload, models, planned_steps)
    task = RandomTask(spec, workload, steps)
    renderer = Renderer.load(ModelSource.of(spec))
    policy = Policy.load(ModelSource.of(spec), device)
    policy.add_adapter(spec.train, seed=0)
    teacher = Policy.load(ModelSource(spec.train.teacher_model), device) if spec.train.teacher_model else None
    data = prepare(spec, task, renderer, set())
    reporter = Reporter(lambda event: print(event.text) if event.kind == "log" else None)
    profile = make_profile(data, renderer.positions, False, policy.shape, teacher.shape if teacher else None)
    parts = assemble(spec, data, task, renderer, policy, TeacherModel(teacher) if teacher else None, reporter)
    return Bench(spec, data, profile, parts)


def run_steps(workload: Workload, bench: Bench, steps: int) -> list[Step]:
    data = bench.data
    parts = bench.parts
    sampler = None
    if parts.rollouts:
        parts.rollouts.sampler = sampler = SetLengths(parts.rollouts.sampler)

    timed = []
    for step in range(steps):
        rows = data.rows[step * workload.rows : (step + 1) * workload.rows]
        if sampler:
            sampler.lengths = workload.lengths(step)
        started = time.perf_counter()
        result = parts.trainer.step(step + 1, rows)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        sampled = sum(len(turn.completion.tokens) for episode in result.episodes for turn in episode.turns)
        tokens = sampled or sum(len(row.samples[0].trained) for row in rows)
        timed.append(Step(time.perf_counter() - started, tokens))
        print(timed[-1], result.metrics)
    return timed


def _example(number: int, tokens: list[int], supervised: bool) -> Example:
    # For SFT, the first token is the prompt and the template's end token takes the place of the last.
    prompt, answer = (words(tokens[:1]), words(tokens[1:-1])) if supervised else (words(tokens), None)
    reference = [{"role": "assistant", "content": answer}] if answer else []
    return Example(number, SourceLocation("random", number), prompt, [{"role": "user", "content": prompt}], reference)


def _spec(workload: Workload, models: Path, steps: int) -> RunSpec:
    train: dict[str, Any] = {"max_steps": steps, "eval_examples": 0, "lora_rank": LORA_RANK, "learning_rate": 1e-5}
    train["max_context_tokens"] = workload.prompt + workload.longest
    if workload.algorithm == "sft":
        train["batch_size"] = workload.rows
    else:
        train |= {"prompts_per_step": workload.rows, "group_size": workload.group}
        train["max_completion_tokens"] = workload.longest
    if workload.teacher:
        train["teacher_model"] = str(models / workload.teacher)
    environment = {"dataset": "random", "reward": "exact"} if workload.algorithm == "grpo" else {"dataset": "random"}
    model = str(models / workload.model)
    return parse_spec({"model": model, "algorithm": workload.algorithm, "environment": environment, "train": train})
