"""Writes and reads the folder from which a run resumes. docs/architecture.md describes the format."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file

from flash.core.probe import PROBE_FILE, LogprobProbe
from flash.core.verdict import Outcome
from flash.core.wire import OPTIMIZER_FILE, TRAINED_FILE
from flash.engine.model.policy import Policy
from flash.train.callbacks.alerts import AlertState
from flash.train.callbacks.best_checkpoint import Standing

STATE_FILE = "state.json"


class TrainerState(BaseModel):
    """Row order, learning rate and random numbers all follow from `step`."""

    format: Literal[1, 2] = 2
    step: int
    before: dict[str, Outcome]
    """How each held-out case fared before training, by its id."""
    scoring: str = ""
    """A digest of how they were asked and scored. Where that has changed, or format 1 lacks it, `before` is void."""
    split_by_input: bool = False
    """The run began with format 1, and keeps the training rows that it had."""
    watch: AlertState = AlertState()
    standing: Standing = Standing()


def snapshot(
    state: TrainerState,
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    trained: set[str],
    probe: LogprobProbe | None = None,
    add_record: Callable[[Path], None] = lambda _: None,
) -> Callable[[Path], None]:
    """Copies all that training changes to the host. The function that it returns can then write it at leisure."""
    weights = {name: weight.detach().to("cpu", copy=True) for name, weight in policy.trainable().items()}
    moments = {
        f"{name}/{part}": tensor.to("cpu", copy=True)
        for name, weight in policy.trainable().items()
        for part, tensor in optimizer.state.get(weight, {}).items()
    }

    def write(folder: Path) -> None:
        policy.save_adapter(folder, weights)
        save_file(moments, folder / OPTIMIZER_FILE)
        (folder / STATE_FILE).write_text(state.model_dump_json())
        (folder / TRAINED_FILE).write_text("\n".join(sorted(trained)))
        if probe:
            (folder / PROBE_FILE).write_text(probe.model_dump_json())
        add_record(folder)

    return write


def read_state(folder: Path) -> TrainerState:
    state = TrainerState.model_validate_json((folder / STATE_FILE).read_bytes())
    state.split_by_input |= state.format == 1
    return state


def restore_optimizer(folder: Path, policy: Policy, optimizer: torch.optim.Optimizer) -> None:
    """Without the file, of which the worker has warned, the optimizer starts afresh."""
    if not (folder / OPTIMIZER_FILE).exists():
        return
    weights = policy.trainable()
    for key, tensor in load_file(folder / OPTIMIZER_FILE).items():
        name, _, part = key.rpartition("/")
        optimizer.state[weights[policy.own_name(name)]][part] = tensor.to(policy.device, copy=True)
