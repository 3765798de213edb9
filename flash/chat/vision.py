"""How a model takes images: the tokens that stand for one, and the numbers that its vision tower reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flash.chat.source import ModelSource
from flash.core.pictures import open_image, size_of

if TYPE_CHECKING:
    import numpy as np

__all__ = ["FAMILIES", "Vision", "open_image"]


@dataclass(frozen=True)
class Family:
    length: Callable[["Vision", int, int], int]
    """The tokens for an image of this width and height."""
    mark: str = "{image}"
    """What the chat template writes for an image. Each name is a token: `NAME_token_id` in the model's config."""
    spelling: str = "{image}"
    """What the model's processor makes of the mark, before it repeats `{image}`."""


def _merged_patches(vision: "Vision", width: int, height: int) -> int:
    return vision.processor.get_number_of_image_patches(height, width, {}) // vision.processor.merge_size**2


def _tower_patches(vision: "Vision", width: int, height: int) -> int:
    tower = vision.config.vision_config
    with_class_token = tower.model_type == "clip_vision_model"
    first_dropped = vision.config.vision_feature_select_strategy == "default"
    return (tower.image_size // tower.patch_size) ** 2 + with_class_token - first_dropped


FAMILIES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen2_5_vl"), Family(_merged_patches)),
    "gemma3": Family(lambda vision, *_: vision.config.mm_tokens_per_image, "{boi}", "\n\n{boi}{image}{eoi}\n\n"),
    "llava": Family(_tower_patches),
}


class Vision:
    def __init__(self, source: ModelSource, config: Any) -> None:
        self._source, self.config, self.family = source, config, FAMILIES[config.model_type]
        self.token: int = config.image_token_id

    @classmethod
    def load(cls, source: ModelSource, config: Any = None) -> "Vision | None":
        """None for a model that takes no images, or whose way of taking them is not known here."""
        from transformers import AutoConfig

        config = config or source.load(AutoConfig)
        return cls(source, config) if config.model_type in FAMILIES else None

    @cached_property
    def processor(self) -> Any:
        """Loaded at the first image. Pillow's gives the same numbers everywhere, and needs no torch."""
        # The name at the library's top level asks for torchvision, whichever backend is wanted.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self._source.load(AutoImageProcessor, backend="pil")

    def length(self, data: bytes) -> int:
        """How many tokens the tower's output replaces."""
        return self.family.length(self, *size_of(data))

    def pixels(self, data: bytes) -> dict[str, "np.ndarray"]:
        """One image, as the model's `get_image_features` takes it."""
        # Gemma's crops are off, as in its own processor.
        whole = {"do_pan_and_scan": False} if hasattr(self.processor, "do_pan_and_scan") else {}
        outputs = self.processor(images=[open_image(data)], return_tensors="np", **whole)
        return {name: outputs[name] for name in ("pixel_values", "image_grid_thw") if name in outputs}
