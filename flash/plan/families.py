"""The architectures that are known to support sequence packing, by their text model's `model_type`."""

from flash.core.errors import InputError
from flash.core.profile import Layers, ModelShape
from flash.spec.schema import RunSpec

# Each with the best way in which its layers can run on a GPU. Any other is tested when its run starts.
FAMILIES: dict[str, Layers] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), "fused"),
    **dict.fromkeys(("gemma", "gemma3_text", "qwen3_5_text", "ouro"), "compiled"),
    **dict.fromkeys(("gemma2", "qwen2_5_vl_text", "qwen3_vl_text", "huginn_raven"), "eager"),
    **dict.fromkeys(("mixtral", "qwen3_moe", "qwen3_5_moe_text"), "eager"),
}


def require_suited(spec: RunSpec, shape: ModelShape) -> None:
    """Raises if the spec has a key that this model has no use for."""
    if spec.train.loop_weighting and shape.loops == 1:
        raise InputError(f"train.loop_weighting is for looped models, and `{spec.model}` runs its layers once")
