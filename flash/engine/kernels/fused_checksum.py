"""`checksum.digests_of` for a whole model's 16-bit tensors, in one launch that reads each element once."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from flash.engine.kernels.checksum import COLUMNS, SPAN, digests_of, digests_of_sums, multipliers


class FusedChecksums:
    """Call it for the digests of `tensors` as they are then."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """They must keep their addresses, as they must for a CUDA graph."""
        self._tensors = tensors
        self._suited = [_is_suited(tensor) for tensor in tensors]
        spans = []
        for tensor in self._chosen(True):
            starts = np.arange(0, tensor.numel(), SPAN, dtype=np.int64)
            spans.append(np.stack([tensor.data_ptr() + 2 * starts, np.minimum(SPAN, tensor.numel() - starts)], axis=1))
        self._spans = torch.from_numpy(np.concatenate(spans)).to(tensors[0].device) if spans else None

    def __call__(self) -> list[str]:
        found = {False: iter(digests_of(self._chosen(False)))}
        if self._spans is not None:
            sums = self._spans.new_empty(len(self._spans))
            _sum_spans[len(sums),](self._spans, *multipliers(sums.device), sums, COLUMNS, num_warps=8)
            found[True] = iter(digests_of_sums(sums, self._chosen(True)))
        return [next(found[suited]) for suited in self._suited]

    def _chosen(self, suited: bool) -> list[Tensor]:
        return [tensor for tensor, its in zip(self._tensors, self._suited, strict=True) if its == suited]


def _is_suited(tensor: Tensor) -> bool:
    return tensor.element_size() == 2 and tensor.is_contiguous() and tensor.data_ptr() % 16 == tensor.numel() % 8 == 0


@triton.jit
def _sum_spans(spans, row_factors, col_factors, out, BLOCK: tl.constexpr):
    span = tl.program_id(0)
    data = tl.multiple_of(tl.load(spans + 2 * span).to(tl.pointer_type(tl.int16)), 16)
    count = tl.multiple_of(tl.load(spans + 2 * span + 1).to(tl.int32), 8)
    cols = tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.int64)
    for row in range(tl.cdiv(count, BLOCK)):
        offs = row * BLOCK + cols
        bits = tl.load(data + offs, offs < count, 0).to(tl.int32)
        # Both have 32 bits, so that this is one instruction.
        acc += tl.where(bits == -32768, 0, bits).to(tl.int64) * tl.load(row_factors + row).to(tl.int32).to(tl.int64)
    tl.store(out + span, tl.sum(acc * tl.load(col_factors + cols)))
