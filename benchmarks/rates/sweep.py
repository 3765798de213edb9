"""Trains one task at several multiples of its default rate, in one process, and scores each on its held-out cases."""

import json
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from benchmarks.rates.tasks import LARGER, Task, make_tasks
from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.common.workspace import Workspace
from flash.data.defaults import with_learning_rate
from flash.data.prepare import prepare
from flash.engine.backend import Backend
from flash.engine.model.policy import Policy
from flash.envs.loading import open_task
from flash.envs.packaging.package import pack
from flash.plan import fit
from flash.plan.schedule import rows_of_step
from flash.spec.schema import RunSpec
from flash.spec.validation import parse_spec
from flash.train.components import TeacherModel, assemble
from flash.train.evaluation.verdicts import paired_cases, verdict_of
from flash.train.reporter import Reporter
from flash.train.trainer import Trainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESULTS_FILE = "results.jsonl"


class Job(NamedTuple):
    task: str
    is_larger: bool
    seed: int
    factors: tuple[float, ...]


class Setting(NamedTuple):
    data: Path
    model: str
    larger: str
    out: Path
    adapters: Path
    tiny: bool


def sweep(job: Job, setting: Setting) -> None:
    fit.GPU_PACKS = (6144,)  # type: ignore[assignment]  # So that all the jobs fit on one GPU.
    with TemporaryDirectory() as scratch:
        _sweep(job, setting, Workspace(Path(scratch)))
    os._exit(0)  # vLLM is slow to shut down.


def _sweep(job: Job, setting: Setting, workspace: Workspace) -> None:
    task = make_tasks(setting.data, workspace.root)[job.task]
    spec = _spec(job, task, setting)
    pack(spec.environment, workspace.package)
    environment = open_task(spec, workspace)
    source = ModelSource.of(spec)
    renderer = Renderer.load(source)
    data = prepare(spec, environment, renderer, set())
    policy = Policy.load(source, DEVICE)
    spec = with_learning_rate(data.spec, policy.shape, data.steps, workspace)
    if task.start:
        policy.load_adapter(_when_saved(setting.adapters / task.start), trainable=True)
    else:
        policy.add_adapter(spec.train, job.seed)
    reporter = Reporter(lambda _: None)
    parts = assemble(spec, data, environment, renderer, policy, _teacher(spec, task, setting), reporter)

    start = policy.copy_of_weights()
    before = parts.evaluator.measure("before")
    for factor in job.factors:
        policy.set_weights(start)
        rate = factor * spec.train.learning_rate
        trial = spec.model_copy(update={"train": spec.train.model_copy(update={"learning_rate": rate})})
        backend = Backend(parts.backend.model)  # With an optimizer of its own.
        trainer = Trainer(trial, data.steps, backend, parts.trainer.algorithm, reporter)
        steps = [
            trainer.step(step, [data.rows[index] for index in rows_of_step(spec, len(data.rows), step)]).metrics
            for step in range(1, data.steps + 1)
        ]
        if factor == 1 and not job.is_larger and not job.seed:
            policy.save_adapter(setting.adapters / f"{job.task}.new")
            (setting.adapters / f"{job.task}.new").rename(setting.adapters / job.task)
        verdict = verdict_of(data, paired_cases(data, before, parts.evaluator.measure("after")), data.steps)
        result = {"task": job.task, "is_larger": job.is_larger, "seed": job.seed, "factor": factor}
        result |= {"default": spec.train.learning_rate, "steps": data.steps}
        result |= verdict.model_dump(include={"metric", "before", "after", "gain", "cases", "label"})
        result["diverged"] = verdict.result == "worse" or any(step["grad_norm"] is None for step in steps)
        with (setting.out / RESULTS_FILE).open("a") as file:
            file.write(json.dumps(result) + "\n")
    environment.close()


def _spec(job: Job, task: Task, setting: Setting) -> RunSpec:
    train: dict[str, Any] = dict(task.train)
    if task.teacher:
        train["teacher_model"] = setting.larger if task.teacher == LARGER else setting.model
    if setting.tiny:
        train |= {"max_examples": 2, "eval_examples": 2, "max_completion_tokens": 4}
    environment = {key: str(value) for key, value in task.environment.items()}
    model = setting.larger if job.is_larger else setting.model
    return parse_spec(
        {"model": model, "algorithm": task.algorithm, "seed": job.seed, "environment": environment, "train": train}
    )


def _teacher(spec: RunSpec, task: Task, setting: Setting) -> TeacherModel | None:
    if not (task.teacher and spec.train.teacher_model):
        return None
    teacher = Policy.load(ModelSource(spec.train.teacher_model), DEVICE)
    if task.teacher != LARGER:
        teacher.load_adapter(_when_saved(setting.adapters / task.teacher), trainable=False)
    return TeacherModel(teacher)


def _when_saved(folder: Path) -> Path:
    """Another job trains it."""
    while not folder.exists():
        time.sleep(1)
    return folder
