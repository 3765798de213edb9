"""Checks a run on the user's machine, from the very package that a worker would get."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from flash.chat.grammar import Grammar
from flash.chat.model_source import ModelSource
from flash.chat.renderer import Renderer
from flash.chat.vocabulary import translator_for
from flash.cli.preflight.environment import require_trainable
from flash.cli.preflight.inputs import fetch_lineage, gather_inputs
from flash.cli.preflight.profiles import import_transformers_alone, keep_profile, profile_file, profile_of
from flash.cli.preflight.teacher import find_teacher_key, pinned_teacher, try_api
from flash.common.caches import rows_of_user
from flash.common.settings import load_settings
from flash.common.workspace import Workspace
from flash.core.profile import Profile
from flash.data.defaults import with_learning_rate
from flash.data.prepare import PreparedData
from flash.data.prepare_cache import cached_prepare
from flash.data.tables.arrow import release_memory
from flash.data.tables.examples import ExampleTable
from flash.envs.checks import check_task
from flash.envs.loading import open_task
from flash.plan.families import require_suited
from flash.spec.schema import RunSpec
from flash.train.teachers.api.teacher import require_no_images


@dataclass(frozen=True)
class Checked:
    spec: RunSpec
    """With its models and checkpoints pinned."""
    data: PreparedData
    profile: Profile
    renderer: Renderer
    warnings: list[str]
    """From the checks of the environment. `data` has those that the run will repeat."""
    notes: list[str]


def check(spec: RunSpec, workspace: Workspace, spec_folder: Path, force: bool) -> Checked:
    logging.disable(logging.WARNING)  # The libraries' advice is about work that only the trainer does.
    import_transformers_alone(spec)
    spec, _, teacher = fetch_lineage(spec, workspace)
    key = find_teacher_key(spec, spec_folder)
    spec = gather_inputs(spec, workspace, spec_folder)
    with closing(open_task(spec, workspace)) as task:
        examples = ExampleTable.of(task.read())
        warnings = require_trainable(check_task(task, examples, spec.algorithm), force)
        source = ModelSource.of(spec).pinned()
        renderer = Renderer.load(source, thinking=spec.thinking)
        cache = rows_of_user(load_settings().data_dir)
        data = cached_prepare(spec, task, renderer, workspace, cache, examples=examples)
        del examples  # `data` has them mapped from the cache.
        release_memory()
    workspace.write_secrets(workspace.read_secrets() | key)  # Only now, since the environment got all of them.
    file = profile_file(spec, workspace)
    spec = data.spec
    train = spec.train
    if train.structured_outputs:
        Grammar(train.structured_outputs, renderer.tokenizer, renderer.end_tokens, spec.thinking).check()
    if teacher_source := ModelSource.of_teacher(spec, teacher):
        require_no_images(data.images and bool(train.teacher_url))
        teacher_source = pinned_teacher(spec, teacher_source)
        translator_for(renderer, teacher_source, images=data.images)  # It refuses one that cannot read the student.
        train = train.model_copy(update={"teacher_revision": teacher_source.revision})
    pinned = spec.model_copy(update={"revision": source.revision, "train": train})
    profile = profile_of(pinned, teacher_source, workspace, data, renderer.positions, task.multi_turn)
    require_suited(spec, profile.model)
    pinned = with_learning_rate(pinned, profile.model, data.steps, workspace)
    keep_profile(file, profile, pinned)
    if teacher_source and train.teacher_url:
        warnings = [*warnings, *try_api(spec, teacher_source, renderer, key)]
    return Checked(pinned, data, profile, renderer, warnings, task.notes)
