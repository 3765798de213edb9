"""Confines logits to the tokens that a grammar allows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Finite, so that it can be subtracted from itself.
MASKED_LOGIT = -1e9


def apply_token_masks(logits: Tensor, allowed: Sequence[bytes] | None) -> Tensor:
    """One mask for each row. A token beyond a mask's end, such as a teacher's padding, is not allowed."""
    if not allowed:
        return logits
    size = -(-logits.shape[1] // 8)
    packed = np.frombuffer(bytearray().join(mask[:size].ljust(size, b"\0") for mask in allowed), np.uint8)
    bits = torch.from_numpy(packed).to(logits.device).view(len(allowed), size, 1)
    bits = bits >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, MASKED_LOGIT)
