"""Whether an adapter's files suit a model. Both PEFT and vLLM pass over a key that they have no layer for."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch.nn import Linear
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from flash.chat.model_source import ModelSource
from flash.core.errors import InputError, first_line
from flash.core.wire import ADAPTER_FILES
from flash.engine.model.adapter_names import own_name
from flash.engine.model.policy import model_class

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


def skeleton(source: ModelSource, kind: Any = None) -> Any:
    """The model's layers without their weights, which are neither fetched nor held."""
    config = source.load(AutoConfig)
    with torch.device("meta"):
        return (kind or model_class(config)).from_config(config, trust_remote_code=source.trust_remote_code)


def layer_sizes(model: Any) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each layer that can be adapted. Call it before any is."""
    linear = ((name, module) for name, module in model.named_modules() if isinstance(module, Linear | Conv1D))
    return {name: (x.nx, x.nf) if isinstance(x, Conv1D) else (x.in_features, x.out_features) for name, x in linear}


def has_only_flat_names(folder: Path, config: Any) -> bool:
    """Whether it was trained on Qwen3.5's text model alone, as by earlier versions."""
    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS_FILE, "pt") as file:
        keys = file.keys()
        return all(own_name(key, config) != key for key in keys)
    return False


def keep_own_names(folder: Path, config: Any) -> None:
    """Leaves an adapter of Qwen3.5, in place, with just the names of the whole model."""
    with suppress(OSError, SafetensorError):  # `require_fit` names the fault.
        stored = load_file(folder / WEIGHTS_FILE)
        if (own := {own_name(key, config): weight for key, weight in stored.items()}).keys() != stored.keys():
            save_file(own, draft := folder / "renamed")
            draft.replace(folder / WEIGHTS_FILE)


def require_fit(folder: Path, layers: dict[str, tuple[int, int]], model_config: Any) -> bool:
    """Returns whether the adapter changes the model at all."""
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        rank = int(config["r"])
        targets = list(config["target_modules"])
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            keys = file.keys()
            shapes = {own_name(key, model_config): tuple(file.get_slice(key).get_shape()) for key in keys}
            changes = any(file.get_tensor(key).any() for key in keys if ".lora_B." in key)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"the adapter's files cannot be read: {first_line(error)}") from None
    if stray := [key for key in shapes if not ((match := _KEY.fullmatch(key)) and match[1] in layers)]:
        raise InputError(
            f"{len(stray)} of the adapter's {len(shapes)} keys match no layer of the model, such as {stray[0]}"
        )
    wanted = {
        f"base_model.model.{name}.lora_{half}.weight": shape
        for name, (inputs, outputs) in layers.items()
        if any(f".{name}".endswith(f".{target}") for target in targets)
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    for key in sorted(wanted.keys() | shapes.keys()):
        if (found := shapes.get(key)) != (needed := wanted.get(key)):
            raise InputError(f"the adapter has {found or 'nothing'} for {key}, and its config asks for {needed}")
    if not shapes:
        raise InputError("the adapter has no weights")
    return changes
