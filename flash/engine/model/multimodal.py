"""What a model needs besides token ids: images, the positions that they imply, and the seed of a latent."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from flash.chat.vision import Vision
from flash.core.errors import InputError
from flash.core.sample import Image
from flash.engine.model.looped import LoopedModel

# A group's episodes, and a conversation's turns, show the same images.
CACHED_IMAGES = 32


class MultimodalInputs:
    """Makes those for one model."""

    def __init__(self, model: Any, vision: Vision | None) -> None:
        self._model = model
        self._vision = vision
        self.pixels = lru_cache(CACHED_IMAGES)(self._pixels)
        self.has_mrope = hasattr(model.base_model, "get_rope_index")
        """Whether it has M-RoPE, in which a position is three numbers: time, row and column."""
        self.bidirectional_images = model.config.model_type == "gemma3"
        """Whether an image's tokens also attend to its later ones."""

    def positions(self, length: int, images: Sequence[Image]) -> np.ndarray:
        """Of one sequence, as one row, or three that are equal for text."""
        if not (self.has_mrope and images):
            return np.tile(np.arange(length), (3 if self.has_mrope else 1, 1))
        kinds = torch.from_numpy(_image_mask(length, images))[None].long()
        grids = torch.from_numpy(np.concatenate([self.pixels(one.data)["image_grid_thw"] for one in images]))
        return self._model.base_model.get_rope_index(kinds, kinds, image_grid_thw=grids)[0][:, 0].numpy()

    def inputs(
        self, tokens: np.ndarray, positions: np.ndarray, images: Sequence[Sequence[Image]], latent: Any
    ) -> dict[str, Any]:
        """The model's arguments for rows of `tokens`. `positions` has one more dimension in front, as `positions()`."""
        arrays = {"input_ids": tokens, "position_ids": positions if self.has_mrope else positions[0]}
        if shown := [self.pixels(one.data) for row in images for one in row]:
            arrays |= {name: np.concatenate([one[name] for one in shown]) for name in shown[0]}
        if self._vision:
            inside = np.stack([_image_mask(tokens.shape[1], row) for row in images])
            # The model finds its images by this id, which can also be sampled, and then reads as token 0.
            arrays["input_ids"] = np.where((tokens == self._vision.token) & ~inside, 0, tokens)
            if shown and self.bidirectional_images:
                arrays["token_type_ids"] = inside.astype(int)
        return arrays | ({"latent": latent} if isinstance(self._model, LoopedModel) else {})

    def _pixels(self, data: bytes) -> dict[str, np.ndarray]:
        if not self._vision:
            raise InputError(f"a `{self._model.config.model_type}` model cannot be shown images")
        return self._vision.pixels(data)


def _image_mask(length: int, images: Sequence[Image]) -> np.ndarray:
    inside = np.zeros(length, dtype=bool)
    for image in images:
        inside[image.at : image.at + image.length] = True
    return inside
