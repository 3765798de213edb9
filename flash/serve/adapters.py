"""Whether an adapter's files suit a model. Both PEFT and vLLM pass over a key that they have no layer for."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError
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

T = TypeVar("T", bound=BaseModel)
CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES
_KEY = "base_model.model.{}.lora_{}.weight"


def meta_model(source: ModelSource) -> Any:
    """The model on the meta device: its layers without their weights, which are neither fetched nor held."""
    config = source.load(AutoConfig)
    with torch.device("meta"):
        return model_class(config).from_config(config, trust_remote_code=source.trust_remote_code)


def layer_sizes(model: Any) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each layer that can be adapted. Call it before any is."""
    linear = ((name, module) for name, module in model.named_modules() if isinstance(module, Linear | Conv1D))
    return {name: (x.nx, x.nf) if isinstance(x, Conv1D) else (x.in_features, x.out_features) for name, x in linear}


def normalize_keys(folder: Path, config: Any) -> None:
    """Leaves an adapter of Qwen3.5, in place, with just the names of the whole model."""
    with suppress(OSError, SafetensorError):  # `require_fit` names the fault.
        stored = load_file(folder / WEIGHTS_FILE)
        own = {own_name(key, config): weight for key, weight in stored.items()}
        if own.keys() != stored.keys():
            save_file(own, folder / "renamed")
            (folder / "renamed").replace(folder / WEIGHTS_FILE)


def require_fit(folder: Path, layers: dict[str, tuple[int, int]], model_config: Any) -> bool:
    """Raises unless its keys and shapes match `layers`. Returns whether the adapter changes the model at all."""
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
    known = {_KEY.format(name, half) for name in layers for half in "AB"}
    if stray := [key for key in shapes if key not in known]:
        share = f"{len(stray)} of the adapter's {len(shapes)} keys"
        raise InputError(f"{share} match no layer of the model, such as {stray[0]}")
    wanted = {
        _KEY.format(name, half): shape
        for name, (inputs, outputs) in layers.items()
        if any(f".{name}".endswith(f".{target}") for target in targets)
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    for key in sorted(wanted.keys() | shapes.keys()):
        found = shapes.get(key) or "nothing"
        if shapes.get(key) != wanted.get(key):
            raise InputError(f"the adapter has {found} for {key}, and its config asks for {wanted.get(key)}")
    if not shapes:
        raise InputError("the adapter has no weights")
    return changes


def read_json(kind: type[T], file: Path) -> T | None:
    """One of a checkpoint's files, if it has that."""
    try:
        return kind.model_validate_json(file.read_bytes()) if file.exists() else None
    except ValidationError:
        raise InputError(f"its {file.name} is damaged") from None
