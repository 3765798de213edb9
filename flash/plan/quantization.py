"""Quantized bases: which forms can be loaded, what they take, and what cannot be done with them."""

import re
from collections.abc import Mapping
from typing import Any

from flash.core.adapter_config import HEAD
from flash.core.errors import InputError
from flash.core.profile import ModelShape, Profile, Quantization
from flash.core.wire import Checkpoint
from flash.spec.schema import RunSpec

KEY = 'train.quantization = "4bit"'
# vLLM quantizes the same layers of these as transformers does: each linear layer of the decoder, by itself.
VLLM_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")
# Their code only calls its linear layers. Others' may read a weight itself, and would find packed bytes.
FAMILIES = (*VLLM_FAMILIES, "qwen3_5_text", "qwen2_5_vl_text", "qwen3_vl_text", "phi3", "olmo2", "granite")
# The bytes of a weight, with its share of the scale that 64 have. That has 8 bits, which vLLM expands to 32.
_BYTES = 0.516
_BYTES_IN_VLLM = 0.5625
_LAYER_PART = re.compile(r"(?:model\.)?(?:language_model\.)?(?:model\.)?layers\.\d+(?:\.(mlp|self_attn)(\.\w+)?)?")


def published_as(whole: Mapping[str, Any]) -> Quantization | None:
    """The form of the checkpoint that has this config.json. None for one that cannot be loaded."""
    settings = _settings(whole)
    if not settings:
        return "none"
    method = settings.get("quant_method")
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        return "4bit" if settings.get("bnb_4bit_quant_storage", "uint8") == "uint8" else None
    if method == "fp8":  # Other tools write that name too, and scales that transformers would pass over.
        return "fp8" if "weight_block_size" in settings else None
    return "mxfp4" if method == "mxfp4" and whole.get("model_type") == "gpt_oss" else None


def require_loadable(name: str, whole: Mapping[str, Any]) -> Quantization:
    """`published_as`, or an error that names the form."""
    if form := published_as(whole):
        return form
    method = _settings(whole).get("quant_method")
    how = f" ({str(method)[:40]})" if method else ""
    raise InputError(
        f"the model `{name}` is quantized{how} in a form that Flash cannot load. It loads FP8 with a "
        "`weight_block_size`, gpt-oss's MXFP4, and bitsandbytes' 4 bits stored as uint8; name the original weights"
    )


def as_published(shape: ModelShape, whole: Mapping[str, Any]) -> ModelShape:
    """The shape in the form that its config.json states."""
    form = published_as(whole) or "none"
    skipped = _settings(whole).get("llm_int8_skip_modules")
    if form == "4bit" and isinstance(skipped, list):
        layers = sum(_share_of_layer(shape, str(name)) for name in skipped)
        shape = shape.model_copy(update={"unquantized_share": min(1.0, layers / shape.layers)})
    return quantized(shape, form)


def quantized(shape: ModelShape, form: Quantization) -> ModelShape:
    """The shape with its base in that form. With `none`, it stays as it is."""
    if form == "none":
        return shape
    if form != "4bit":  # vLLM would round the activations too, and so run another model than the trainer's.
        return shape.model_copy(update={"quantization": form, "vllm": False})
    vllm = shape.vllm and shape.family in VLLM_FAMILIES and not shape.tower_parameters
    return shape.model_copy(update={"quantization": form, "vllm": vllm, "traceable": False})


def with_adapted_head(shape: ModelShape) -> ModelShape:
    """Nothing can be merged into 4 bits, and in most families vLLM takes no LoRA on the head."""
    return shape.model_copy(update={"vllm": False}) if shape.in_4_bits else shape


def student_shape(spec: RunSpec, shape: ModelShape) -> ModelShape:
    """That of the spec's model as the run loads it. Raises for what a base in 4 bits cannot do."""
    shape = loaded_shape(spec, spec.model, shape, spec.train.quantization or "none")
    if shape.in_4_bits and spec.train.precision == "fp8":
        raise InputError('train.precision = "fp8" cannot go with a base in 4 bits; remove the key')
    return with_adapted_head(shape) if HEAD in (spec.train.lora_targets or ()) else shape


def as_loaded(spec: RunSpec, profile: Profile, teacher: Checkpoint | None) -> Profile:
    """The profile with both of those shapes. `teacher` is the checkpoint that the spec names as one, if it does."""
    shapes = {"model": student_shape(spec, profile.model)}
    if profile.teacher:
        asked = teacher.quantization if teacher else "none"
        shapes["teacher"] = loaded_shape(spec, spec.train.teacher_model or "", profile.teacher, asked)
    return profile.model_copy(update=shapes)


def weight_bytes(shape: ModelShape, in_vllm: bool = False) -> float:
    """Of the text model on a GPU. FP8 and MXFP4 are dequantized, and the embedding and head are never quantized."""
    if not shape.in_4_bits:
        return 2 * shape.parameters
    packed = (shape.parameters - shape.table_parameters) * (1 - shape.unquantized_share)
    return 2 * (shape.parameters - packed) + packed * (_BYTES_IN_VLLM if in_vllm else _BYTES)


def dequantizing_bytes(shape: ModelShape) -> int:
    """The largest matrix in bf16, which lasts for one product."""
    return 2 * shape.hidden * max(2 * shape.feed_forward, 2 * shape.query + 2 * shape.key) * shape.in_4_bits


def loaded_shape(spec: RunSpec, name: str, shape: ModelShape, asked: Quantization) -> ModelShape:
    """That of a run's student or teacher. A teacher that is a checkpoint is `asked` for as its own run had it."""
    if asked == "4bit" and shape.quantization not in ("none", "4bit"):
        form = shape.quantization.upper()
        raise InputError(f"{KEY} needs the original weights, and `{name}` is published in {form}; remove the key")
    shape = quantized(shape, asked)
    if not shape.in_4_bits:
        return shape
    advice = "remove train.quantization" if asked == "4bit" else "name the original weights"
    if shape.experts:
        raise InputError(f"`{name}` cannot run in 4 bits, since bitsandbytes leaves experts as they are; {advice}")
    if shape.family not in FAMILIES:
        raise InputError(f"`{name}` cannot run in 4 bits, since Flash has not checked `{shape.family}` so; {advice}")
    if spec.gpu.count > 1:
        raise InputError(f"`{name}` in 4 bits runs on one GPU, and gpu.count is {spec.gpu.count}; set it to 1")
    if spec.gpu.nodes > 1:
        raise InputError(f"`{name}` in 4 bits runs on one GPU, and gpu.nodes is {spec.gpu.nodes}; set it to 1")
    return shape


def _settings(whole: Mapping[str, Any]) -> Mapping[str, Any]:
    for part in (whole, whole.get("text_config")):
        if isinstance(part, Mapping) and (settings := part.get("quantization_config")):
            return settings if isinstance(settings, Mapping) else {"quant_method": None}
    return {}


def _share_of_layer(shape: ModelShape, name: str) -> float:
    """Roughly, of a module that a checkpoint has left in 16 bits, as Unsloth's do with a few."""
    match = _LAYER_PART.fullmatch(name)
    if not match:
        return 0
    attention = 2 * (shape.query + shape.key)
    widths = {"mlp": 3 * shape.feed_forward, "self_attn": attention}
    whole = sum(widths.values())
    return widths.get(match[1], whole) / whole / (3 if match[2] else 1)
