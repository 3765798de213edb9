"""Fused linear cross-entropy. The logits turn into their own gradient in place, so they are made once and not kept."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def read_logprobs(logits: Tensor, targets: Tensor, temperature: float = 1, with_grad: bool = False) -> Tensor:
    """The log-probs of `targets`. `with_grad` overwrites the logits with the gradient of those."""
    count, vocabulary = logits.shape
    out = logits.new_empty(count, dtype=torch.float32)
    settings = {"VOCAB": vocabulary, "BLOCK": 8192, "num_warps": 16}
    _logprobs[count,](logits, targets, out, 1 / temperature, int(with_grad), logits.stride(0), **settings)
    return out


class FusedLogprobs(torch.autograd.Function):
    """From hidden states through the frozen LM head to the targets' log-probs."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logits = states @ head.T
        logprobs = read_logprobs(logits, targets, temperature, with_grad=ctx.needs_input_grad[0])
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(logits @ head)
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (d_states,) = ctx.saved_tensors
        return (d_states * gradient[:, None]).to(d_states.dtype), None, None, None


@triton.jit(do_not_specialize=["with_grad"], do_not_specialize_on_alignment=["targets"])
def _logprobs(logits, targets, out, scale, with_grad, stride, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    target = tl.load(targets + row)
    chosen = tl.load(logits + target).to(tl.float32) * scale
    m_i = chosen
    l_i = 0.0
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(logits + cols, cols < VOCAB, float("-inf")).to(tl.float32) * scale
        m_ij = tl.maximum(m_i, tl.max(x))
        l_i = l_i * tl.exp(m_i - m_ij) + tl.sum(tl.exp(x - m_ij))
        m_i = m_ij
    tl.store(out + row, chosen - m_i - tl.log(l_i))
    if with_grad:
        for start in range(0, VOCAB, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            x = tl.load(logits + cols, cols < VOCAB, 0).to(tl.float32) * scale
            dx = tl.where(cols == target, 1.0, 0.0) - tl.exp(x - m_i) / l_i
            tl.store(logits + cols, dx * scale, cols < VOCAB)
