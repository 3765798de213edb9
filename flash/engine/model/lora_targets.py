"""Which of a model's layers an adapter is put on."""

from collections.abc import Iterable
from typing import Any

from peft.tuners.lora import LoraLayer
from torch.nn import Linear
from transformers.pytorch_utils import Conv1D

from flash.core.errors import InputError

# Layers that choose MoE experts, or a loop to stop at. A small change in one is a jump in the model's output.
_ROUTERS = ("gate", "router", "shared_expert_gate", "early_exit_gate")


def lora_targets(model: Any, wanted: list[str] | None) -> list[str]:
    """PEFT's `target_modules`, among the text decoder's linear layers: not the head, a vision tower, or MoE experts."""
    inner = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    modules = {name: x for name, x in model.named_modules() if ".lora_" not in name and ".base_layer" not in name}
    linear = [name for name, x in modules.items() if x in inner and isinstance(x, Linear | Conv1D | LoraLayer)]
    known = sorted({name.rpartition(".")[2] for name in linear})
    for target in wanted or []:
        if not _matching(linear, [target]):
            raise InputError(f"train.lora_targets: `{target}` is not one of this model's layers: {', '.join(known)}")
    targets = wanted or [name for name in known if name not in _ROUTERS]
    # Short names are what other tools expect in an adapter, but they must not reach further.
    chosen = _matching(linear, targets)
    return targets if chosen == _matching(modules, targets) else chosen


def _matching(names: Iterable[str], targets: list[str]) -> list[str]:
    return [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]
