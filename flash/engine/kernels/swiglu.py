"""SwiGLU: the SiLU of the first half of each row, the gate, times the second half."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def swiglu(gate_up: Tensor, out: Tensor) -> None:
    """Writes the product to `out`."""
    width = gate_up.shape[1] // 2
    _forward[len(gate_up) * triton.cdiv(width, _BLOCK),](gate_up, out, out.stride(0), width, _BLOCK, num_warps=8)


def swiglu_backward(dy: Tensor, gate_up: Tensor, out: Tensor) -> None:
    """Writes the gradient of `gate_up` to `out`."""
    count, width = dy.shape
    _backward[count * triton.cdiv(width, _BLOCK),](dy, gate_up, out, out.stride(0), width, _BLOCK, num_warps=8)


@triton.jit
def _load_halves(gate_up, N: tl.constexpr, BLOCK: tl.constexpr):
    blocks: tl.constexpr = (N + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + row * 2 * N + cols, cols < N, 0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * N + N + cols, cols < N, 0).to(tl.float32)
    return row, cols, gate, up


@triton.jit
def _forward(gate_up, out, out_stride, N: tl.constexpr, BLOCK: tl.constexpr):
    row, cols, gate, up = _load_halves(gate_up, N, BLOCK)
    tl.store(out + row * out_stride + cols, gate * tl.sigmoid(gate) * up, cols < N)


@triton.jit
def _backward(dy_ptr, gate_up, out, out_stride, N: tl.constexpr, BLOCK: tl.constexpr):
    row, cols, gate, up = _load_halves(gate_up, N, BLOCK)
    dy = tl.load(dy_ptr + row * N + cols, cols < N, 0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(out + row * out_stride + cols, dy * up * sigmoid * (1 + gate * (1 - sigmoid)), cols < N)
    tl.store(out + row * out_stride + N + cols, dy * gate * sigmoid, cols < N)
