"""The two sets of weight names that an adapter of Qwen3.5 needs.

vLLM and `AutoModelForImageTextToText` have its layers under `language_model`, and `AutoModelForCausalLM` has not. Each
passes over the weights that it has no layer for, and would answer as the base model.
"""

from pathlib import Path
from typing import Any

from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

_NESTED = "model.language_model.layers."
_FLAT = "model.layers."


def own_name(name: str, config: Any) -> str:
    """The name in the whole model, with its vision tower."""
    return name.replace(_FLAT, _NESTED) if _has_both(config) and _NESTED not in name else name


def add_flat_names(folder: Path, config: Any) -> None:
    """Gives each weight of a saved adapter its name in the text model too."""
    if _has_both(config):
        nested = {name: weight.clone() for name, weight in load_file(folder / SAFETENSORS_WEIGHTS_NAME).items()}
        flat = {name.replace(_NESTED, _FLAT): weight.clone() for name, weight in nested.items()}
        save_file(nested | flat, folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})


def _has_both(config: Any) -> bool:
    return config.model_type in ("qwen3_5", "qwen3_5_moe")
