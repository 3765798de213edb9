"""The hooks of the training loop, and the run that they are about."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from flash.chat.renderer import Renderer
from flash.common.workspace import Workspace
from flash.core.verdict import Verdict
from flash.data.prepare import PreparedData
from flash.spec.schema import RunSpec
from flash.train.checkpoints.fingerprints import Fingerprints
from flash.train.checkpoints.saver import PendingCheckpoint, Saver
from flash.train.checkpoints.state import TrainerState
from flash.train.components import Components
from flash.train.reporter import Reporter
from flash.train.row_schedule import RowSchedule
from flash.train.trainer import StepResult

Weights = dict[Tensor, Tensor]


class Callback:
    """Overrides the hooks that it needs. What must survive a resume goes into the run's `state`."""

    def on_train_begin(self) -> None:
        """Before this attempt's first step."""

    def on_phase_begin(self, phase: str, step: int) -> None:
        """Training or a scoring of the held-out cases begins, under the weights of `step`."""

    def on_step_begin(self, step: int) -> None:
        """Before its rollouts."""

    def on_step_end(self, result: StepResult) -> None:
        """After the update. It may add metrics."""

    def on_log(self, result: StepResult) -> None:
        """After every `on_step_end`, also where one has raised."""

    def on_evaluate(self, step: int, since: int, change: Verdict | None) -> None:
        """With `eval_every`. `since` is the step of the best score so far; `change` is from there, if it is earlier."""

    def on_save(self, checkpoint: PendingCheckpoint) -> None:
        """It may add files."""

    def on_train_end(self) -> None:
        """After the last step, and before its checkpoint."""

    def on_verdict(self, verdict: Verdict, folder: Path) -> None:
        """Before the verdict's files are uploaded."""


class CallbackList(Callback):
    """Calls each hook on all its callbacks, in order."""

    def __init__(self) -> None:
        self._callbacks: list[Callback] = []
        for hook in vars(Callback):
            if hook.startswith("on_"):
                setattr(self, hook, self._on_all(hook))

    def extend(self, callbacks: Iterable[Callback]) -> None:
        self._callbacks += callbacks

    def _on_all(self, hook: str) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            for callback in self._callbacks:
                getattr(callback, hook)(*arguments)

        return call


@dataclass(kw_only=True)
class TrainingRun:
    """All that the loop and its callbacks work with."""

    spec: RunSpec
    data: PreparedData
    workspace: Workspace
    reporter: Reporter
    secrets: list[str]
    """Their values, which nothing that is stored may hold."""
    renderer: Renderer
    components: Components
    fingerprints: Fingerprints
    state: TrainerState
    schedule: RowSchedule
    saver: Saver
    best_weights: Weights | None
    """Those of `RUN/best` so far."""
    callbacks: CallbackList = field(default_factory=CallbackList)

    def save(self) -> None:
        """Begins a checkpoint of the current step, unless it has one."""
        if self.state.step == self.saver.last_step:
            return
        checkpoint = self.saver.reserve(self.state, final=self.state.step == self.data.steps)
        checkpoint.writers.append(self.components.backend.save_state())
        self.callbacks.on_save(checkpoint)
        self.saver.write(checkpoint)
        if self.components.backend.executor.size > 1:  # When another rank fails, torchrun ends this one at once.
            self.saver.finish()

    def pause(self) -> None:
        """Gives up the episodes under way, and waits for the last checkpoint."""
        if self.components.rollouts:
            self.components.rollouts.close()
        self.saver.finish()  # An error in a later step must not cost the checkpoint that was begun.

    def close(self) -> None:
        self.pause()
        self.fingerprints.close()
