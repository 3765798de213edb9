"""Opens a run's environment from its package."""

from flash.core.spec import RunSpec
from flash.core.workspace import Workspace
from flash.envs.dataset_task import DatasetTask
from flash.envs.package import Layout, unpack
from flash.envs.python_task import PythonTask
from flash.envs.task import Task


def open_task(spec: RunSpec, workspace: Workspace) -> Task:
    unpack(workspace.package, workspace.environment)
    entry, train_file, eval_file = Layout.of(spec.environment, workspace.environment)
    if entry:
        return PythonTask(spec.environment, entry, train_file, eval_file)
    assert train_file
    return DatasetTask(spec.environment, train_file, eval_file, needs_output=spec.algorithm == "sft")
