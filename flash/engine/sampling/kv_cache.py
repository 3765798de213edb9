"""The KV cache of the transformers sampler."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from flash.core.sample import Image
from flash.engine.model.policy import Policy


class DecodeBatch:
    """Sequences that a transformers model extends together, with their KV cache. One row for each of `latents`."""

    def __init__(self, policy: Policy, latents: Sequence[int]) -> None:
        self._policy = policy
        self._latents = np.array(latents)[:, None]
        self._mask = np.zeros((len(latents), 0), dtype=int)
        self._next_positions = np.zeros((len(latents), 1), dtype=int)
        self._cache: Any = None

    def extend(
        self,
        tokens: np.ndarray,
        mask: np.ndarray | None = None,
        positions: np.ndarray | None = None,
        images: Sequence[Sequence[Image]] | None = None,
        every_token: bool = False,
    ) -> Tensor:
        """Each row's logits after the last of these tokens, or after every one. `mask` is false for left padding."""
        policy = self._policy
        if positions is None:
            positions = self._next_positions + policy.multimodal.positions(tokens.shape[1], ())[:, None]
        self._next_positions = positions.max((0, 2))[:, None] + 1
        self._mask = np.concatenate([self._mask, np.ones_like(tokens) if mask is None else mask], axis=1)
        inputs = policy.inputs(tokens, positions, images or [()] * len(tokens), self._latents)
        inputs["attention_mask"] = policy.to_device(self._mask)
        kept = tokens.shape[1] if every_token else 1
        with policy.autocast():
            output = policy.model(**inputs, past_key_values=self._cache, use_cache=True, logits_to_keep=kept)
        self._cache = output.past_key_values
        logits = output.logits[:, -kept:].float()
        return logits if every_token else logits[:, -1]

    def read(self, tokens: np.ndarray) -> Tensor:
        """Each row's logits after each of these tokens."""
        return self.extend(tokens, every_token=True)

    def keep(self, rows: list[int]) -> None:
        """Some rows end, or are repeated."""
        self._cache.reorder_cache(self._policy.to_device(rows))
        self._mask = self._mask[rows]
        self._next_positions = self._next_positions[rows]
        self._latents = self._latents[rows]
