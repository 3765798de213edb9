"""Gated DeltaNet, Qwen3.5's linear attention, over a tree pack.

Its state runs from token to token, so the pack is cut at every fork into *nodes*. A node starts from its parent's last
state, or from nothing, and its convolution looks back along its own path.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from flash.engine.packing import Forks


def install(model: Any) -> None:
    """Linear attention layers follow a tree where they are given its `forks`, and otherwise run unchanged."""
    for module in model.modules():
        if type(module).__name__ in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"):
            module.forward = partial(_forward, module)


def _forward(layer: Any, hidden_states: Tensor, forks: Forks | None = None, **rest: Any) -> Tensor:
    if forks is None:
        return type(layer).forward(layer, hidden_states, **rest)
    beta = layer.in_proj_b(hidden_states).sigmoid()
    decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)
    gate = layer.in_proj_z(hidden_states)
    mixed = _mix(layer, layer.in_proj_qkv(hidden_states), decay, beta, forks)
    return layer.out_proj(layer.norm(mixed, gate.view_as(mixed)).flatten(2))


@torch.compiler.disable
def _mix(layer: Any, inputs: Tensor, decay: Tensor, beta: Tensor, forks: Forks) -> Tensor:
    causal_conv1d = _causal_conv1d
    gated_delta_rule = _gated_delta_rule
    if inputs.is_cuda and inputs.dtype == torch.bfloat16:
        from flash.engine.kernels.gated_deltanet import causal_conv1d, gated_delta_rule  # They need Triton.
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    query, key, value = causal_conv1d(inputs, layer.conv1d.weight[:, 0], forks).split(widths, dim=-1)
    query, key = (x.unflatten(-1, (-1, layer.head_k_dim)) for x in (query, key))
    return gated_delta_rule(query, key, value.unflatten(-1, (-1, layer.head_v_dim)), decay, beta, forks)


def _causal_conv1d(inputs: Tensor, weight: Tensor, forks: Forks) -> Tensor:
    # Place -1 is a row of zeros, and is its own predecessor.
    rows = pad(inputs[0], (0, 0, 0, 1))
    previous = forks.to_device(np.append(forks.previous, -1) % (len(inputs[0]) + 1))
    total = rows * weight[:, -1]
    for back in range(2, weight.shape[1] + 1):
        rows = rows.index_select(0, previous)
        total = total + rows * weight[:, -back]
    return silu(total[None, :-1])


def _gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, forks: Forks) -> Tensor:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    query, key = (x.repeat_interleave(value.shape[2] // key.shape[2], dim=2) for x in (query, key))
    sizes = np.diff(forks.bounds).tolist()
    nodes = zip(*(x.split(sizes, dim=1) for x in (query, key, value, decay, beta)), strict=True)
    outputs = []
    states: dict[int, Tensor] = {}
    for number, (node, parent) in enumerate(zip(nodes, forks.parents.tolist(), strict=True)):
        output, states[number] = torch_chunk_gated_delta_rule(
            *node,
            chunk_size=min(64, sizes[number]),
            initial_state=states.get(parent),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        outputs.append(output)
    return torch.cat(outputs, dim=1)
