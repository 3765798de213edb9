"""Sequences that a transformers model extends together, with their cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from flash.core.sample import Image
from flash.engine.model.policy import Policy


class DecodeBatch:
    def __init__(self, policy: Policy, latents: Sequence[int]) -> None:
        """One row for each of `latents`."""
        self._policy = policy
        self._latents = np.array(latents)[:, None]
        self._mask = np.zeros((len(latents), 0), dtype=int)
        self._next = np.zeros((len(latents), 1), dtype=int)
        self._cache: Any = None

    def extend(
        self,
        tokens: np.ndarray,
        real: np.ndarray | None = None,
        positions: np.ndarray | None = None,
        images: Sequence[Sequence[Image]] | None = None,
    ) -> Tensor:
        """Each row's logits for the token after these. `real` is false for padding, which stands on the left."""
        return self._forward(tokens, real, positions, images, kept=1)[:, -1]

    def read(self, tokens: np.ndarray) -> Tensor:
        """Each row's logits after each of these tokens."""
        return self._forward(tokens, None, None, None, kept=tokens.shape[1])

    def _forward(
        self,
        tokens: np.ndarray,
        real: np.ndarray | None,
        positions: np.ndarray | None,
        images: Sequence[Sequence[Image]] | None,
        kept: int,
    ) -> Tensor:
        policy = self._policy
        if positions is None:
            positions = self._next + policy.multimodal.positions(tokens.shape[1], ())[:, None]
        self._next = positions.max((0, 2))[:, None] + 1
        self._mask = np.concatenate([self._mask, np.ones_like(tokens) if real is None else real], axis=1)
        inputs = policy.inputs(tokens, positions, images or [()] * len(tokens), self._latents)
        mask = policy.to_device(self._mask)
        with policy.autocast():
            output = policy.model(
                **inputs, attention_mask=mask, past_key_values=self._cache, use_cache=True, logits_to_keep=kept
            )
        self._cache = output.past_key_values
        return output.logits[:, -kept:].float()

    def keep(self, rows: list[int]) -> None:
        """Some rows end, or are repeated."""
        self._cache.reorder_cache(self._policy.to_device(rows))
        self._mask = self._mask[rows]
        self._next = self._next[rows]
        self._latents = self._latents[rows]
