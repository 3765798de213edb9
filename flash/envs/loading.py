"""Opens a run's environment from its package."""

import shutil
from pathlib import Path

from flash.core.errors import InputError
from flash.core.spec import RunSpec
from flash.core.workspace import Workspace
from flash.envs.dataset_task import DatasetTask
from flash.envs.package import Layout, unpack
from flash.envs.python_task import PythonTask
from flash.envs.task import Task


def open_task(spec: RunSpec, workspace: Workspace) -> Task:
    shutil.rmtree(workspace.environment, ignore_errors=True)
    unpack(workspace.package, workspace.environment)
    layout = Layout.of(spec.environment, workspace.environment)
    train_file, eval_file = _only(layout.train_files), _only(layout.eval_files)
    if layout.entry:
        return PythonTask(spec.environment, layout.entry, train_file, eval_file)
    assert train_file
    return DatasetTask(spec.environment, train_file, eval_file, needs_output=spec.algorithm == "sft")


def _only(files: list[Path]) -> Path | None:
    if len(files) > 1:
        raise InputError(f"a dataset must be one file, but this one is {len(files)}")
    return files[0] if files else None
