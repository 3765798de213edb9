"""The GPU's way through linear attention, in Triton's interpreter."""

import numpy as np
import pytest
import torch

from flash.engine.forward import gated_deltanet
from flash.engine.packing import make_packs
from tests.support.models.sample_trees import group

pytest.importorskip("triton")


class Index(int):
    """In the interpreter a loop's index is a plain number, which the kernels take for a tensor."""

    def to(self, _):
        return int(self)


@pytest.mark.parametrize("own_gradients", [False, True])
def test_trls_kernels_follow_the_tree_as_the_plain_loop_does(monkeypatch, own_gradients):
    from flash.engine.kernels import gated_deltanet as delta_kernels

    if own_gradients:
        monkeypatch.setattr(delta_kernels.kernels, "chunk_bwd_dqkwg", delta_kernels.gradients_within_chunks)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        monkeypatch.setattr(delta_kernels.kernels, "range", lambda *x: [*map(Index, range(*x))], raising=False)
    (pack,) = make_packs(group(70, 2, 4) + group(1, 2, 3), 512)
    forks = gated_deltanet.Forks(pack, lambda values, dtype=None: torch.as_tensor(np.asarray(values, dtype)).to(device))
    torch.manual_seed(0)
    sizes = [(1, len(pack.tokens), width) for width in (64, 2, 2)]
    inputs = [torch.randn(size, device=device, requires_grad=True) for size in sizes]
    taps = torch.randn(64, 4)

    def results(causal_conv1d, gated_delta_rule):
        query, key, value = (
            causal_conv1d(inputs[0], taps.to(device), forks).unflatten(-1, (4, 16)).split([1, 1, 2], dim=2)
        )
        output = gated_delta_rule(query, key, value, -0.1 * inputs[1].sigmoid(), inputs[2].sigmoid(), forks)
        return output, *torch.autograd.grad(output.mul(30).sin().sum(), inputs)

    expected = results(gated_deltanet._causal_conv1d, gated_deltanet._gated_delta_rule)
    for ours, wanted in zip(
        results(delta_kernels.causal_conv1d, delta_kernels.gated_delta_rule), expected, strict=True
    ):
        assert (ours - wanted).norm() < (1e-4 if device == "cpu" else 1e-2) * wanted.norm()
