"""The training loop: score the held-out cases, train, and score them again."""

from collections.abc import Callable
from contextlib import closing

from flash.common.workspace import Workspace
from flash.core.errors import CapError, ScoringError
from flash.core.machines import Device
from flash.core.states import Reason
from flash.engine.distributed.executor import ONE_PROCESS, Executor
from flash.plan.schedule import is_save_step
from flash.train.callbacks.base import TrainingRun
from flash.train.held_out import publish_verdict, score_before
from flash.train.reporter import Reporter
from flash.train.setup import Setup


def run_attempt(
    workspace: Workspace,
    device: Device,
    reporter: Reporter,
    should_stop: Callable[[], bool],
    executor: Executor = ONE_PROCESS,
) -> Reason:
    """One attempt at a run, from its start or from a checkpoint."""
    setup = Setup(workspace, device, reporter, should_stop, executor)
    with closing(setup.open_task()) as task, closing(setup.build(task)) as run:
        before = score_before(run)
        if not train_until(run, run.data.steps, should_stop):
            return Reason.CANCELLED
        run.saver.finish()
        if run.spec.train.eval_examples != 0:
            publish_verdict(run, before)
        return Reason.COMPLETED


def train_until(run: TrainingRun, last_step: int, should_stop: Callable[[], bool]) -> bool:
    """Whether it reached `last_step`, which may lie before the run's own last."""
    run.callbacks.on_train_begin()
    run.callbacks.on_phase_begin("training", run.state.step)
    for step in range(run.state.step + 1, last_step + 1):
        if should_stop():
            run.save()
            return False
        try:
            _step(run, step)
        except (ScoringError, CapError):
            run.save()  # A step that failed has changed nothing yet.
            raise
        run.saver.check()
        if step == run.data.steps:
            try:
                run.callbacks.on_train_end()
            finally:
                run.save()
        elif is_save_step(run.spec.train, step) or run.state.best_now:
            run.save()
    return True


def _step(run: TrainingRun, step: int) -> None:
    run.reporter.progress("training", step - 1, run.data.steps)
    run.callbacks.on_step_begin(step)
    result = run.components.trainer.step(step, run.schedule.rows(step), run.schedule.later_rows(step))
    run.schedule.observe(step, result.episodes)
    run.state.step = step
    try:
        run.callbacks.on_step_end(result)
    finally:  # The step is taken, whatever becomes of its held-out score.
        run.callbacks.on_log(result)
