"""Starts whichever job that trains an assignment is for."""

from collections.abc import Callable

from flash.common.workspace import Workspace
from flash.core.machines import Device
from flash.core.states import Reason
from flash.core.wire import Assignment, JobKind
from flash.engine.distributed.executor import ONE_PROCESS, Executor
from flash.train.loop import run_attempt
from flash.train.reporter import Reporter
from flash.train.sweep.loop import run_sweep


def run_training(
    workspace: Workspace,
    device: Device,
    reporter: Reporter,
    should_stop: Callable[[], bool],
    executor: Executor = ONE_PROCESS,
) -> Reason:
    """One attempt at a run or a sweep."""
    kind = Assignment.model_validate_json(workspace.assignment.read_bytes()).kind
    run = run_sweep if kind is JobKind.SWEEP else run_attempt
    return run(workspace, device, reporter, should_stop, executor)
