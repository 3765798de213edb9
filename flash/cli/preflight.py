"""Checks a run on the user's machine, from the very package that a worker would get."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from flash.chat.renderer import Renderer
from flash.chat.source import ModelSource
from flash.chat.vocabulary import require_same_tokens
from flash.cli.checking import require_trainable
from flash.cli.embedded import connect
from flash.cli.inputs import gather_inputs
from flash.core.lineage import trace_lineage
from flash.core.spec import RunSpec
from flash.core.wire import TRAINED_FILE
from flash.core.workspace import Workspace
from flash.envs.checks import check_task
from flash.envs.loading import open_task
from flash.train.data import Data, prepare


@dataclass(frozen=True)
class Checked:
    spec: RunSpec
    """With its models and checkpoints pinned."""
    data: Data
    renderer: Renderer
    warnings: list[str]
    """From the checks of the environment. `data` has those that the run will repeat."""
    notes: list[str]


def check(spec: RunSpec, workspace: Workspace, spec_folder: Path, force: bool) -> Checked:
    logging.disable(logging.WARNING)  # The libraries' advice is about work that only the trainer does.
    spec, init, teacher = trace_lineage(spec, lambda reference: connect().checkpoint(reference))
    for checkpoint, folder in ((init, workspace.init), (teacher, workspace.teacher)):
        if checkpoint:
            connect().download_checkpoint(checkpoint, folder, [TRAINED_FILE])
    spec = gather_inputs(spec, workspace, spec_folder)
    with closing(open_task(spec, workspace)) as task:
        warnings = require_trainable(check_task(task, task.examples, spec.algorithm), force)
        source = ModelSource.of(spec).pinned()
        renderer = Renderer.load(source, thinking=spec.thinking)
        data = prepare(spec, task, renderer, workspace.trained_by_ancestors())
    train = spec.train
    if teacher_source := ModelSource.of_teacher(spec, teacher):
        teacher_source = teacher_source.pinned()
        require_same_tokens(renderer, teacher_source)
        train = train.model_copy(update={"teacher_revision": teacher_source.revision})
    pinned = spec.model_copy(update={"revision": source.revision, "train": train})
    return Checked(pinned, data, renderer, warnings, task.notes)
