"""Linear layers that read the same input, with their adapters, as one matrix:

    [ W  B ]      forward:   y  = [ x   s x A' ] [ W  B ]'
    [ A  0 ]      backward:  dx = [ dy  s dy B ] [ W ; A ]

So the adapter's wide products are a few more columns of the base's, and cost no pass over memory. Nothing is merged:
W stays as it is, and the two are summed in fp32 inside the product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import Parameter

# Products are fastest on rows that begin at a multiple of this many elements.
ALIGNMENT = 64


class _Adapter(NamedTuple):
    a: Parameter
    b: Parameter
    outputs: slice
    ranks: slice


class Projection:
    def __init__(self, layers: Sequence[Any]) -> None:
        """The layers' own weights become views of the matrix, so the model goes on working and takes no more room."""
        bases = [layer.get_base_layer() if isinstance(layer, LoraLayer) else layer for layer in layers]
        adapted = [layer for layer in layers if isinstance(layer, LoraLayer)]
        self.inputs = bases[0].in_features
        self.outputs = sum(base.out_features for base in bases)
        self.rank = _rounded_up(sum(layer.r["default"] for layer in adapted), 16)
        self._scale = adapted[0].scaling["default"] if adapted else 0
        self._bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        matrix = rows_like(bases[0].weight, self.outputs + self.rank, self.inputs + self.rank).zero_()
        self._forward = matrix[: self.outputs]
        self._backward = matrix[:, : self.inputs]
        self._a = self._backward[self.outputs :]
        self._b = self._forward[:, self.inputs :]
        self._adapters: list[_Adapter] = []
        outputs = ranks = slice(0)
        for layer, base in zip(layers, bases, strict=True):
            outputs = slice(outputs.stop, outputs.stop + base.out_features)
            base.weight.data = self._backward[outputs].copy_(base.weight)
            if layer is not base:
                ranks = slice(ranks.stop, ranks.stop + layer.r["default"])
                weights = layer.lora_A["default"].weight, layer.lora_B["default"].weight
                self._adapters.append(_Adapter(*weights, outputs, ranks))

    def copies(self) -> list[tuple[Tensor, Parameter]]:
        """Each place in the matrix that must be kept equal to a weight of the adapter."""
        return [
            pair
            for one in self._adapters
            for pair in ((self._a[one.ranks], one.a), (self._b[one.outputs, one.ranks], one.b))
        ]

    def new_input(self, count: int) -> Tensor:
        """The caller fills its first `inputs` columns."""
        return rows_like(self._a, count, self.inputs + self.rank)

    def new_gradient(self, count: int) -> Tensor:
        """The caller fills its first `outputs` columns."""
        return rows_like(self._a, count, self.outputs + self.rank)

    def narrow(self, wide: Tensor) -> None:
        """Fill the input's last columns."""
        if self.rank:
            wide[:, self.inputs :].addmm_(wide[:, : self.inputs], self._a.T, beta=0, alpha=self._scale)

    def forward(self, wide: Tensor) -> Tensor:
        self.narrow(wide)
        return torch.nn.functional.linear(wide, self._forward, self._bias)

    def add_gradients(self, gradient: Tensor, wide: Tensor) -> None:
        """Add to the adapter's gradients, and fill the last columns of `gradient`."""
        if not self.rank:
            return
        of_output = gradient[:, : self.outputs]
        of_narrow = gradient[:, self.outputs : self.outputs + self.rank]
        of_narrow.addmm_(of_output, self._b, beta=0, alpha=self._scale)
        of_b = _in_fp32(of_output.T, wide[:, self.inputs :])
        of_a = _in_fp32(of_narrow.T, wide[:, : self.inputs])
        for one in self._adapters:
            _add_gradient(one.a, of_a[one.ranks])
            _add_gradient(one.b, of_b[one.outputs, one.ranks])

    def backward(self, gradient: Tensor, wide: Tensor) -> Tensor:
        """`add_gradients`, and the input's gradient."""
        self.add_gradients(gradient, wide)
        return gradient[:, : self.outputs + self.rank] @ self._backward


def rows_like(like: Tensor, count: int, width: int) -> Tensor:
    return like.new_empty(count, _rounded_up(width, ALIGNMENT))[:, :width]


def _rounded_up(number: int, unit: int) -> int:
    return number + -number % unit


def _in_fp32(left: Tensor, right: Tensor) -> Tensor:
    return left @ right if left.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


def _add_gradient(weight: Parameter, gradient: Tensor) -> None:
    weight.grad = gradient.contiguous() if weight.grad is None else weight.grad.add_(gradient)
