"""Checksums of tensors, taken where they lie and at the speed of memory.

A tensor is cut into spans. Each element's bits are multiplied by an odd number that depends on its place in the span,
and summed modulo 2^64; the digest is a hash of those sums. Integer sums come out the same in any order and on any
device, and one changed element always changes its span's. It is made to catch faults, not forgery.
"""

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from flash.core.audit_record import short_digest

# A span is ROWS x COLUMNS elements. An element's multiplier is its row's times its column's.
ROWS = 64
COLUMNS = 4096
SPAN = ROWS * COLUMNS
SPANS_AT_ONCE = {"cpu": 1, "cuda": 32}


@torch.no_grad()
def digests_of(tensors: Sequence[Tensor]) -> list[str]:
    """One for each tensor."""
    sums = [_span_sums(span) for tensor in tensors for span in _pieces(tensor)]
    return digests_of_sums(torch.cat(sums), tensors) if sums else []


def digests_of_sums(sums: Tensor, tensors: Sequence[Tensor]) -> list[str]:
    """From the sums of all their spans, in order."""
    data = sums.cpu().numpy().astype("<i8").tobytes()
    digests = []
    start = 0
    for tensor in tensors:
        end = start + 8 * -(-tensor.numel() // SPAN)
        digests.append(short_digest(data[start:end]))
        start = end
    return digests


@cache
def multipliers(device: torch.device) -> tuple[Tensor, Tensor]:
    """Of rows, below 2^31, and of columns."""
    numbers = np.frombuffer(hashlib.shake_256(b"flash").digest(8 * (ROWS + COLUMNS)), "<i8")
    return torch.tensor(numbers[:ROWS] % 2**31 | 1, device=device), torch.tensor(numbers[ROWS:] | 1, device=device)


@cache
def _of_span(device: torch.device) -> Tensor:
    return torch.outer(*multipliers(device)).flatten()


def _pieces(tensor: Tensor) -> list[Tensor]:
    """Each has one span, or a part of one, in a row."""
    flat = tensor.detach().flatten()
    size = SPAN * SPANS_AT_ONCE[tensor.device.type]
    whole = len(flat) - len(flat) % SPAN
    pieces = [flat[start : min(start + size, whole)].view(-1, SPAN) for start in range(0, whole, size)]
    return pieces + ([flat[None, whole:]] if whole < len(flat) else [])


def _span_sums(spans: Tensor) -> Tensor:
    # Adding zero turns -0 into 0. They are the same weight, and which a sum gives depends on the device.
    bits = (spans + 0.0).view(torch.int16 if spans.element_size() == 2 else torch.int32)
    return bits.long().mul_(_of_span(spans.device)[: spans.shape[1]]).sum(1)
