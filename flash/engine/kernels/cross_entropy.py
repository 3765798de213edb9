"""Log-probs of given tokens. The logits turn into their own gradient in place, so they are made once and not kept."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS = 8192


def read_logprobs(logits: Tensor, targets: Tensor, temperature: float = 1, differentiate: bool = False) -> Tensor:
    (count, vocabulary), out = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    settings = (1 / temperature, int(differentiate), logits.stride(0), vocabulary, COLUMNS)
    _logprobs[count,](logits, targets, out, *settings, num_warps=16)
    return out


class Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logits, differentiate = states @ head.T, ctx.needs_input_grad[0]
        logprobs = read_logprobs(logits, targets, temperature, differentiate)
        if differentiate:
            ctx.save_for_backward(logits @ head)
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (of_states,) = ctx.saved_tensors
        return (of_states * gradient[:, None]).to(of_states.dtype), None, None, None


@triton.jit(do_not_specialize=["differentiate"], do_not_specialize_on_alignment=["targets"])
def _logprobs(logits, targets, out, sharpness, differentiate, stride, vocabulary: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits, target = logits + row * stride, tl.load(targets + row)
    chosen = tl.load(logits + target).to(tl.float32) * sharpness
    highest, total = chosen, 0.0
    for start in range(0, vocabulary, block):
        columns = start + tl.arange(0, block)
        x = tl.load(logits + columns, columns < vocabulary, float("-inf")).to(tl.float32) * sharpness
        higher = tl.maximum(highest, tl.max(x))
        highest, total = higher, total * tl.exp(highest - higher) + tl.sum(tl.exp(x - higher))
    tl.store(out + row, chosen - highest - tl.log(total))
    if differentiate:
        for start in range(0, vocabulary, block):
            columns = start + tl.arange(0, block)
            x = tl.load(logits + columns, columns < vocabulary, 0).to(tl.float32) * sharpness
            slope = tl.where(columns == target, 1.0, 0.0) - tl.exp(x - highest) / total
            tl.store(logits + columns, slope * sharpness, columns < vocabulary)
